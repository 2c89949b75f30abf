import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import H100, T4

from launcher.errors import Refusal
from launcher.hardware.catalog import cards, find_cards
from launcher.hardware.nvidia import ProbeError, parse_query, probe, visible
from launcher.hardware.target import GpuRequest, choose_target

MIXED = parse_query(f"0, GPU-aa, {T4}\n1, GPU-ab, {H100}\n2, GPU-c, {T4}\n")


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("Tesla T4", ["t4"]),
        ("L4", ["l4"]),
        ("a10", ["a10"]),
        ("a100", ["a100-40gb", "a100-80gb"]),
        ("A100 80GB", ["a100-80gb"]),
        ("A100-PCIE-40GB", ["a100-40gb"]),
        ("rtx4090", ["rtx-4090"]),
        ("GeForce RTX 2080 Ti", ["rtx-2080-ti"]),
        ("l40", []),
    ],
)
def test_card_names(name, ids):
    assert [card.id for card in find_cards(name)] == ids


def test_each_id_and_reported_name_means_one_card():
    for card in cards():
        assert all(find_cards(name) == (card,) for name in (card.id, *card.reported_as))


def test_the_probe_reads_nvidia_smi(workspace):
    workspace.fake_gpus(T4, "NVIDIA GB10, [N/A], 12.1", "NVIDIA Z9, 1024 MiB, 14.0")
    assert workspace.json("devices")["devices"] == [
        {"card": "t4", "name": "Tesla T4", "vendor": "nvidia", "arch": "7.5", "memory_mib": 15360},
        {"card": "gb10", "name": "NVIDIA GB10", "vendor": "nvidia", "arch": "12.1", "memory_mib": None},
        {"card": None, "name": "NVIDIA Z9", "vendor": "nvidia", "arch": "14.0", "memory_mib": 1024},
    ]


def test_an_old_nvidia_smi_gets_the_capability_from_the_catalog(workspace):
    workspace.fake_nvidia_smi(
        """case "$1" in *compute_cap*) echo 'Field "compute_cap" is not a valid field to query.'; exit 2;; esac\n"""
        "echo '0, GPU-a, Tesla V100-SXM2-16GB, 16160 MiB'"
    )
    assert [device.capability for device in probe(workspace.env)] == [(7, 0)]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo 'Driver/library version mismatch'; exit 18", "mismatch"),
        ("exec sleep 60", "did not answer"),
        ("echo what", "what"),
    ],
)
def test_a_broken_probe_is_not_taken_for_no_gpu(workspace, script, message):
    workspace.fake_nvidia_smi(script)
    with pytest.raises(ProbeError, match=message):
        probe(workspace.env, timeout=2)


def test_no_devices_is_no_gpu(workspace):
    workspace.fake_nvidia_smi("echo 'No devices were found'; exit 6")
    assert probe(workspace.env) == ()


@pytest.mark.parametrize(
    ("mask", "uuids"),
    [("2,0", ["GPU-c", "GPU-aa"]), ("GPU-ab", ["GPU-ab"]), ("0,7,1", ["GPU-aa"]), ("GPU-a", []), ("NoDevFiles", [])],
)
def test_masks(mask, uuids):
    assert [device.uuid for device in visible(MIXED, mask)] == uuids


@given(st.lists(st.integers(0, 2), unique=True), st.booleans())
def test_a_mask_of_selectors_selects_the_same_cards_again(indices, by_uuid):
    chosen = visible(MIXED, ",".join(MIXED[index].uuid if by_uuid else str(index) for index in indices))
    assert [device.uuid for device in chosen] == [MIXED[index].uuid for index in indices]
    assert visible(MIXED, ",".join(device.selector for device in chosen)) == chosen


def test_a_request_takes_only_its_own_kind_of_card():
    target = choose_target(GpuRequest.parse("t4:2"), MIXED, cpu_fallback=False)
    assert [card.selector for card in target.cards] == ["0", "2"]


@pytest.mark.parametrize("request_text", ["a100", "h100:2"])
def test_a_machine_with_other_cards_refuses_even_with_fallback(request_text):
    with pytest.raises(Refusal, match="2 x Tesla T4, 1 x NVIDIA H100"):
        choose_target(GpuRequest.parse(request_text), MIXED, cpu_fallback=True)
