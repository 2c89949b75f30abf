"""The catalog, the families, and the choice of a target."""

from dataclasses import replace

import pytest

from launcher.base.errors import Refusal
from launcher.hardware.catalog import cards, find_cards
from launcher.hardware.device import Device, Vendor
from launcher.hardware.target import GpuRequest, choose_target, target_here


def machine(*names):
    return [replace(find_cards(name)[0].device, selector=str(index)) for index, name in enumerate(names)]


MIXED = machine("t4", "h100", "t4")
SITE = """
    cards:
      z9: {arch: 7.0, memory_mib: 4096, reported_as: [NVIDIA Z9 Ultra], aliases: [zed]}
"""


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("Tesla T4", ["t4"]),
        ("L4", ["l4"]),
        ("L40S", ["l40s"]),
        ("a10", ["a10"]),
        ("A10G", ["a10g"]),
        ("a100", ["a100-40gb", "a100-80gb"]),
        ("A100 80GB", ["a100-80gb"]),
        ("a100_40g", ["a100-40gb"]),
        ("A100-PCIE-40GB", ["a100-40gb"]),
        ("nvidia_a100_80gb_pcie", ["a100-80gb"]),
        ("v100-32g", ["v100-32gb"]),
        ("rtx4090", ["rtx-4090"]),
        ("nvidia_geforce_rtx_2080_ti", ["rtx-2080-ti"]),
        ("H100!", ["h100-sxm"]),
        ("B200+", ["b200", "b300"]),
        ("RTX-PRO-6000", ["rtx-pro-6000"]),
        ("nvidia_h100_80gb_hbm3_3g.40gb", ["h100-sxm-3g.40gb"]),
        ("MI300X", ["mi300x"]),
        ("Intel Max 1550", ["max-1550"]),
        ("Ascend 910B", ["ascend-910b"]),
        ("l40", []),
        ("a1", []),
        ("tesla", []),
        ("NVIDIA A10-4Q", []),
    ],
)
def test_card_names(name, ids):
    assert [card.id for card in find_cards(name)] == ids


def test_each_id_reported_name_and_modal_name_means_one_card():
    for card in cards():
        assert all(find_cards(name) == (card,) for name in (card.id, *card.reported_as, card.modal or card.id))


@pytest.mark.parametrize(
    ("arch", "families", "tf32", "tma"),
    [
        ("7.5", (), False, False),
        ("8.0", (), True, False),
        ("8.9", (), True, False),
        ("9.0", ("hopper",), True, True),
        ("10.3", ("sm100", "blackwell"), True, True),
        ("11.0", (), True, True),
        ("12.0", ("sm120", "blackwell"), True, True),
        ("12.1", ("blackwell",), True, True),
        ("gfx942", (), False, False),
        ("gfx1250", (), False, True),
    ],
)
def test_families(arch, families, tf32, tma):
    card = Device(name="card", vendor=Vendor.AMD if "gfx" in arch else Vendor.NVIDIA, arch=arch, memory_mib=1)
    assert (card.families, card.has_tf32, card.has_tma) == (families, tf32, tma)


@pytest.mark.parametrize(("model", "families"), [("A770", ("arc-a",)), ("B580", ())])
def test_arc_a(model, families):
    assert (
        Device(name=f"Intel(R) Arc(TM) {model} Graphics", vendor=Vendor.INTEL, arch="", memory_mib=1).families
        == families
    )


def test_a_request_takes_only_its_own_kind_of_card():
    target = choose_target(GpuRequest.parse("t4:2"), MIXED, cpu_fallback=False)
    assert [card.selector for card in target.cards] == ["0", "2"]


@pytest.mark.parametrize("request_text", ["a100", "h100:2"])
def test_a_machine_with_other_cards_refuses_even_with_fallback(request_text):
    with pytest.raises(Refusal, match="2 x Tesla T4, 1 x NVIDIA H100"):
        choose_target(GpuRequest.parse(request_text), MIXED, cpu_fallback=True)


def test_one_process_gets_one_vendor_and_one_slice():
    assert [card.vendor for card in target_here(None, machine("t4", "mi300x")).cards] == ["nvidia"]
    slices = machine("h100-3g.40gb", "h100-3g.40gb")
    assert target_here(None, slices).device_count == 1
    with pytest.raises(Refusal, match="only one MIG slice"):
        choose_target(GpuRequest.parse("any:2"), slices, cpu_fallback=False)


def test_a_card_that_the_catalog_lacks_works_from_its_probed_facts(workspace):
    workspace.fake_gpus("Quadro Q1, 4096 MiB, 7.5")
    workspace.write("spec.yaml", "steps: {a: {command: [printenv, XLA_FLAGS]}}")
    for name in ("any", "quadro-q1"):
        assert workspace.json("run", "spec.yaml", "--gpu", name)["tasks"][0]["rewrites"]["lalamo.attention"] == "xla"
    assert workspace.json("devices")["devices"][0]["shared_memory"] == 65536


def test_a_site_file_adds_a_card_and_its_runs_open_without_it(workspace):
    site = workspace.write("config/launch/site.yaml", SITE)
    workspace.write("spec.yaml", "{resources: {gpu: zed, cpu_fallback: true}, steps: {a: {command: ['true']}}}")
    assert "NVIDIA Z9 Ultra" in workspace.json("run", "spec.yaml")["tasks"][0]["target"]
    site.unlink()
    assert workspace.json("status")["state"] == "succeeded"
    assert "spec.yaml:1: resources.gpu: unknown card 'zed'" in workspace.launch("plan", "spec.yaml", status=2).stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("7.0", "volta", ":3: cards.z9.arch: 'volta' is not a compute capability"),
        ("memory_mib", "memory", ":3: cards.z9.memory: unknown key. Did you mean 'memory_mib'?"),
        ("cards", "card", ":2: card: unknown key in a site file. Did you mean 'cards'?"),
    ],
)
def test_a_bad_site_file_is_named_with_its_line(workspace, old, new, message):
    workspace.write("launch-site.yaml", SITE.replace(old, new))
    assert f"launch-site.yaml{message}" in workspace.launch("devices", "--catalog", status=2).stderr
