"""Each vendor's probe, against programs that print what the vendor's own were seen to."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from workspaces import H100, T4

from launcher.base.programs import ProbeError
from launcher.hardware.device import Device
from launcher.hardware.probes import probe
from launcher.hardware.probes.masks import visible

CARDS = [
    Device(name="x", arch="7.5", memory_mib=1, uuid=uuid, selector=str(index))
    for index, uuid in enumerate(["GPU-aa", "GPU-ab", "GPU-c"])
]
MIG_LISTING = """GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-a)
  MIG 3g.40gb     Device  0: (UUID: MIG-11)
  MIG 1g.10gb+me  Device  1: (UUID: MIG-GPU-a/9/0)
GPU 1: Tesla T4 (UUID: GPU-b)"""
NPU_HEAD = """| npu-smi 24.1.0                   Version: 24.1.0                                  |
| NPU   Name        | Health        | Power(W)    Temp(C)       Hugepages-Usage(page)|
| Chip  {ids}       | Bus-Id        | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)    |
+===================+===============+================================================+
"""
NPU_CHIP = """| {npu}     {name}     | OK            | 90.1        35                0    / 0         |
| {chip}             | 0000:C1:00.0  | 0           0    / 0          49290/ 65536     |
"""
NPU_PROCESSES = (
    "| NPU     Chip      | Process id    | Process name     | Process memory(MB)  |\n| 0       0  | 71 | python | 99 |"
)


def prints(text):
    return f"printf '%s\\n' {shlex.quote(text if isinstance(text, str) else json.dumps(text))}"


def seen(workspace, *facts, **env):
    return [tuple(getattr(device, fact) for fact in facts) for device in probe(workspace.env | env)]


def test_nvidia_smi(workspace):
    workspace.fake_gpus(T4, "NVIDIA GB10, [N/A], 12.1", "NVIDIA Z9, 1024 MiB, 14.0")
    keys = ("card", "name", "vendor", "arch", "memory_mib", "unified_memory", "multiprocessors", "driver")
    assert [tuple(map(device.get, keys)) for device in workspace.json("devices")["devices"]] == [
        ("t4", "Tesla T4", "nvidia", "7.5", 15360, False, 40, "580.65.06"),
        ("gb10", "NVIDIA GB10", "nvidia", "12.1", None, True, 48, "580.65.06"),
        (None, "NVIDIA Z9", "nvidia", "14.0", 1024, False, None, "580.65.06"),
    ]


def test_an_old_nvidia_smi_gets_the_capability_from_the_catalog(workspace):
    refusals = (
        f"""*{name}*) echo 'Field "{name}" is not a valid field to query.'; exit 2;;"""
        for name in ("compute_cap", "mig.mode.current")
    )
    workspace.fake_nvidia_smi(
        f"case $1 in {' '.join(refusals)} esac; echo '0, GPU-a, Tesla V100-SXM2-16GB, 16160 MiB, 440.33'"
    )
    assert seen(workspace, "capability", "driver") == [((7, 0), "440.33")]


def test_mig_slices_stand_in_for_their_card(workspace):
    rows = f"0, GPU-a, {H100}, 590.48, Enabled\n1, GPU-b, {T4}, 590.48, [N/A]"
    workspace.fake_nvidia_smi(f'if [ "$1" = -L ]; then {prints(MIG_LISTING)}; else {prints(rows)}; fi')
    large, small = ("3g.40gb", 40960, "MIG-11"), ("1g.10gb+me", 10240, "MIG-GPU-a/9/0")
    facts = ("mig", "memory_mib", "selector")
    assert seen(workspace, *facts) == [large, small, (None, 15360, "1")]
    assert seen(workspace, *facts, CUDA_VISIBLE_DEVICES="MIG-GPU-a/9/0") == [small]
    assert seen(workspace, *facts, CUDA_VISIBLE_DEVICES="0") == [large]
    assert workspace.launch("exec", "--gpu", "h100-3g.40gb", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "MIG-11\n"


@pytest.mark.parametrize("program", ["nvidia-smi", "amd-smi", "rocm-smi", "xpu-smi", "npu-smi"])
@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo 'Driver/library version mismatch'; exit 18", "status 18: Driver/library version mismatch"),
        ("sleep 60 & wait", "did not answer"),
        ("echo what", "'what'"),
        ("true", "printed"),
    ],
)
def test_a_broken_probe_is_not_taken_for_no_gpu(workspace, program, script, message):
    workspace.fake_program(program, script)
    with pytest.raises(ProbeError, match=f"{program}.*{message}"):
        probe(workspace.env, timeout=0.2 if "sleep" in script else 60)


def test_no_devices_is_no_gpu(workspace):
    workspace.fake_nvidia_smi("echo 'No devices were found'; exit 6")
    assert probe(workspace.env) == ()


def test_another_vendors_broken_tool_does_not_hide_working_cards(workspace):
    workspace.fake_gpus(T4)
    workspace.fake_program("rocm-smi", "exit 1")
    assert seen(workspace, "name") == [("Tesla T4",)]


@pytest.fixture
def nvml(workspace):
    """NVIDIA's own Python bindings, over a library of ours."""
    if not shutil.which("cc"):
        pytest.skip("the stand-in for NVML needs a C compiler")
    source, library = Path(__file__).with_name("nvml_stub.c"), workspace.path / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    workspace.fake_gpus(T4)
    workspace.env |= {"LAUNCH_NVML": "1", "LD_LIBRARY_PATH": str(workspace.path)}
    return workspace


def test_nvml_comes_before_nvidia_smi(nvml):
    keys = ("name", "arch", "memory_mib", "multiprocessors", "mig", "unified_memory", "driver")
    assert [tuple(map(device.get, keys)) for device in nvml.json("devices")["devices"]] == [
        ("NVIDIA Z9", "12.1", None, 10, None, True, "610.57.04"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "9.0", 9856, 16, "1g.10gb", False, "610.57.04"),
    ]


def test_a_commands_report_says_how_busy_its_card_was(nvml):
    nvml.write("spec.yaml", "steps: {wait: {command: [sleep, '2'], resources: {gpu: any}}}")
    assert nvml.json("run", "spec.yaml")["tasks"][0]["gpu_busy"] == 0.4
    header, row = nvml.launch("report").stdout.splitlines()[:2]
    assert row[header.index("card busy (%)") :].split()[0] == "40"


def test_when_nvml_fails_nvidia_smi_is_asked_and_when_both_do_both_are_named(nvml):
    nvml.env["STUB_INIT_STATUS"] = "18"
    assert [device["card"] for device in nvml.json("devices")["devices"]] == ["t4"]
    nvml.fake_nvidia_smi("exit 9")
    message = nvml.launch("devices", status=3).stderr
    assert "NVML/RM version mismatch" in message and "nvidia-smi exited with status 9" in message


def amd_smi_entry(index):
    return {
        "gpu": index,
        "asic": {
            "market_name": "MI300X",
            "target_graphics_version": "gfx942:sramecc+:xnack-",
            "num_compute_units": 304,
        },
        "vram": {"size": {"value": 196592, "unit": "MB"}},
        "driver": {"NAME": "amdgpu", "VERSION": "6.10.5"},
    }


@pytest.mark.parametrize("wrap", [list, lambda entries: {"gpu_data": entries}], ids=["rocm6", "rocm7"])
def test_amd_smi(workspace, wrap):
    bare = amd_smi_entry(1) | {"asic": {"market_name": "MI300X", "target_graphics_version": "N/A"}}
    workspace.fake_program(
        "amd-smi", "echo 'WARNING: not in the render group';" + prints(wrap([amd_smi_entry(0), bare]))
    )
    assert (
        seen(workspace, "vendor", "arch", "memory_mib", "multiprocessors", "driver")
        == [("amd", "gfx942", 196592, 304, "6.10.5")] * 2
    )


def test_rocm_smi_stands_in_and_integrated_graphics_are_left_out(workspace):
    cards = {
        "card0": {"VRAM Total Memory (B)": "536870912", "Card Series": "Raphael", "GFX Version": "gfx1036"},
        "card1": {"VRAM Total Memory (B)": "21458059264", "Card Series": "Radeon RX 7900 XT", "GFX Version": "gfx1100"},
        "card2": {"VRAM Total Memory (B)": "68702699520", "Card series": "AMD INSTINCT MI250X"},
        "system": {"Driver version": "6.8"},
    }
    workspace.fake_program("amd-smi", "exit 1")
    workspace.fake_program("rocm-smi", prints(cards))
    assert seen(workspace, "arch", "memory_mib", "selector") == [("gfx1100", 20464, "1"), ("gfx90a", 65520, "2")]


@pytest.mark.parametrize(
    ("masks", "child"),
    [
        ({"ROCR_VISIBLE_DEVICES": "2,3"}, "2,3//"),
        ({"ROCR_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "2,3"}, "2,3//0,1"),
        ({"ROCR_VISIBLE_DEVICES": "2,3", "HIP_VISIBLE_DEVICES": "1"}, "3/0/"),
        ({"HIP_VISIBLE_DEVICES": "3,1"}, "3,1/0,1/"),
    ],
)
def test_a_child_sees_the_amd_cards_that_both_masks_meant(workspace, masks, child):
    workspace.fake_program("amd-smi", prints([amd_smi_entry(index) for index in range(4)]))
    workspace.env |= masks
    shown = workspace.launch(
        "exec", "sh", "-c", "echo $ROCR_VISIBLE_DEVICES/$HIP_VISIBLE_DEVICES/$CUDA_VISIBLE_DEVICES"
    )
    assert shown.stdout.strip() == child


def test_xpu_smi(workspace):
    listing = {
        "device_list": [{"device_id": 0, "device_name": "Intel(R) Data Center GPU Max 1550", "device_type": "GPU"}]
    }
    details = {"memory_physical_size_byte": str(2**37), "number_of_tiles": 2}
    workspace.fake_program("xpu-smi", f'if [ "$2" = -d ]; then {prints(details)}; else {prints(listing)}; fi')
    assert seen(workspace, "vendor", "memory_mib", "selector") == [("intel", 65536, "0"), ("intel", 65536, "1")]
    assert seen(workspace, "selector", ZE_AFFINITY_MASK="1") == [("1",)]
    assert seen(workspace, "memory_mib", ZE_FLAT_DEVICE_HIERARCHY="COMPOSITE") == [(131072,)]


@pytest.mark.parametrize(
    ("ids", "name", "chips", "selectors"),
    [("", "910B4-1", [(0, "0"), (1, "0")], "01"), ("Phy-ID", "Ascend910", [(2, "0     4"), (2, "1     5")], "45")],
)
def test_npu_smi(workspace, ids, name, chips, selectors):
    rows = "".join(NPU_CHIP.format(npu=npu, chip=chip, name=name) for npu, chip in chips)
    workspace.fake_program("npu-smi", prints(NPU_HEAD.format(ids=ids) + rows + NPU_PROCESSES))
    assert seen(workspace, "vendor", "name", "memory_mib", "selector") == [
        ("huawei", name, 65536, each) for each in selectors
    ]
    assert seen(workspace, "selector", ASCEND_RT_VISIBLE_DEVICES=selectors[1]) == [(selectors[1],)]


@pytest.mark.parametrize(
    ("mask", "uuids"),
    [("2,0", ["GPU-c", "GPU-aa"]), ("GPU-ab", ["GPU-ab"]), ("0,7,1", ["GPU-aa"]), ("GPU-a", []), ("NoDevFiles", [])],
)
def test_masks(mask, uuids):
    assert [device.uuid for device in visible(CARDS, mask)] == uuids


@given(st.lists(st.integers(0, 2), unique=True), st.booleans())
def test_a_mask_of_selectors_selects_the_same_cards_again(indices, by_uuid):
    chosen = visible(CARDS, ",".join(CARDS[index].uuid if by_uuid else str(index) for index in indices))
    assert [device.uuid for device in chosen] == [CARDS[index].uuid for index in indices]
    assert visible(CARDS, ",".join(device.selector for device in chosen)) == chosen
