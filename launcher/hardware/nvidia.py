"""Finding the NVIDIA cards that this process may use."""

import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..errors import Refusal
from .catalog import find_cards
from .device import Device

MASK_VARIABLE = "CUDA_VISIBLE_DEVICES"

_FIELDS = ("index", "uuid", "name", "memory.total", "compute_cap")
_TIMEOUT_SECONDS = 30


class ProbeError(Refusal):
    """The probe failed, which says nothing about whether there is a GPU."""

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"cannot tell which GPUs are here: {problem}. Repair that, or set {MASK_VARIABLE}= (empty) to use no GPU."
        )


def probe(environment: Mapping[str, str], timeout: float = _TIMEOUT_SECONDS) -> tuple[Device, ...]:
    mask = environment.get(MASK_VARIABLE)
    program = shutil.which("nvidia-smi", path=environment.get("PATH"))
    if program is None or (mask is not None and mask.strip() in ("", "-1")):
        return ()
    result = _query(program, _FIELDS, timeout)
    if '"compute_cap" is not a valid field' in result.stdout + result.stderr:
        result = _query(program, _FIELDS[:-1], timeout)
    output = (result.stdout + result.stderr).strip()
    if "No devices were found" in output:
        return ()
    if result.returncode != 0:
        raise ProbeError(
            f"nvidia-smi exited with status {result.returncode}: {output.splitlines()[0] if output else ''}"
        )
    return visible(parse_query(result.stdout), mask)


def _query(program: str, fields: Sequence[str], timeout: float) -> subprocess.CompletedProcess[str]:
    command = [program, f"--query-gpu={','.join(fields)}", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=timeout, check=False)
    except subprocess.TimeoutExpired:
        raise ProbeError(f"nvidia-smi did not answer in {timeout:g} seconds") from None
    except OSError as error:
        raise ProbeError(f"nvidia-smi does not start ({error.strerror})") from None


def parse_query(output: str) -> tuple[Device, ...]:
    devices = []
    for line in filter(str.strip, output.splitlines()):
        match [cell.strip() for cell in line.split(",")]:
            case [index, uuid, name, memory, *capability] if index.isdigit():
                mib = re.match(r"\d+", memory)
                arch = _arch(name, "".join(capability))
                devices.append(
                    Device(name=name, arch=arch, memory_mib=int(mib[0]) if mib else None, uuid=uuid, selector=index)
                )
            case _:
                raise ProbeError(f"nvidia-smi printed {line.strip()!r}")
    return tuple(devices)


def _arch(name: str, capability: str) -> str:
    if re.fullmatch(r"\d+\.\d+", capability):
        return capability
    if known := find_cards(name):
        return known[0].device.arch
    raise ProbeError(f"nvidia-smi is too old to give the compute capability of the {name}")


def visible(devices: Sequence[Device], mask: str | None) -> tuple[Device, ...]:
    """Applies a mask as CUDA does: in its order, by index or UUID prefix, up to the first entry that names no card."""
    if mask is None:
        return tuple(devices)
    chosen: dict[str | None, Device] = {}
    for entry in map(str.strip, mask.split(",")):
        if entry.startswith("MIG-"):
            raise ProbeError(f"{MASK_VARIABLE} names a MIG slice, and only whole cards are supported")
        matches = [
            device
            for device in devices
            if entry == device.selector or (entry.startswith("GPU-") and str(device.uuid).startswith(entry))
        ]
        if len(matches) != 1:
            break
        if matches[0].uuid in chosen:
            raise ProbeError(f"{MASK_VARIABLE}={mask} names one card twice")
        chosen[matches[0].uuid] = replace(matches[0], selector=entry)
    return tuple(chosen.values())
