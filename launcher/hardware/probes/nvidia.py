"""NVIDIA cards, through NVML, or through nvidia-smi where that fails."""

import csv
import ctypes
import json
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...base.programs import ProbeError, ask, reading
from ...base.typed import structure
from ..catalog import find_cards, mig_slice
from ..device import Device, Vendor
from .masks import MASKS, visible

_FIELDS = ("index", "uuid", "name", "memory.total", "compute_cap", "driver_version", "mig.mode.current")
_OPTIONAL_FIELDS = _FIELDS[4:]

# Each card, with its slices if MIG is on.
type Inventory = list[tuple[Device, list[Device] | None]]


def probe(environment: Mapping[str, str], timeout: float) -> Sequence[Device]:
    sources = [from_nvml] if environment.get("LAUNCH_NVML") != "0" and _has_nvml() else []
    sources += [from_nvidia_smi] if shutil.which("nvidia-smi", path=environment.get("PATH")) else []
    problems = []
    for source in sources:
        try:
            inventory = source(environment, timeout)
        except ProbeError as error:
            problems.append(str(error))
        else:
            return _usable(inventory, environment.get(MASKS[Vendor.NVIDIA]))
    if problems:
        raise ProbeError("; ".join(problems))
    return ()


def _has_nvml() -> bool:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def from_nvml(environment: Mapping[str, str], timeout: float) -> Inventory:
    """Asks NVML in a separate process, since a call into a stuck driver cannot be interrupted."""
    with reading(ask([sys.executable, "-P", "-m", f"{__package__}.nvml"], environment, timeout, "NVML")) as output:
        return [
            (structure(Device, card), None if slices is None else [structure(Device, part) for part in slices])
            for card, slices in json.loads(output)
        ]


def from_nvidia_smi(environment: Mapping[str, str], timeout: float) -> Inventory:
    """Asks nvidia-smi, dropping from the query each optional field that an old version rejects."""
    fields = list(_FIELDS)
    while True:
        answer = ask(["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader"], environment, timeout)
        unknown = [name for name in _OPTIONAL_FIELDS if name in fields and answer.says(f'"{name}" is not a valid')]
        if not unknown:
            break
        fields.remove(unknown[0])
    if answer.says("No devices were found"):
        return []
    with reading(answer) as output:
        # Warnings, such as one about a corrupted infoROM, are printed among the rows.
        lines = [line for line in output.splitlines() if line.strip() and not line.startswith("WARNING")]
        rows = [dict(zip(fields, map(str.strip, cells), strict=True)) for cells in csv.reader(lines)]
        cards = [(_card(row), row.get("mig.mode.current") == "Enabled") for row in rows]
    if not cards:
        raise ProbeError("nvidia-smi printed nothing")
    listing = ask(["nvidia-smi", "-L"], environment, timeout).checked() if any(mig for _, mig in cards) else ""
    return [(card, _slices(card, listing) if mig else None) for card, mig in cards]


def _card(row: Mapping[str, str]) -> Device:
    memory, arch = re.match(r"\d+", row["memory.total"]), row.get("compute_cap", "")
    if not re.fullmatch(r"\d+\.\d+", arch):
        if not (known := find_cards(row["name"])):
            raise ProbeError(
                f"nvidia-smi does not give the compute capability of the {row['name']}, and no card in the site file "
                "is reported as that"
            )
        arch = known[0].device.arch
    return Device(
        name=row["name"],
        arch=arch,
        memory_mib=int(memory[0]) if memory else None,
        unified_memory=row["memory.total"] in ("[N/A]", "[Not Supported]"),
        driver=row.get("driver_version"),
        uuid=row["uuid"],
        selector=str(int(row["index"])),
    )


def _slices(card: Device, listing: str) -> list[Device]:
    """A card's MIG slices, from the `listing` of `nvidia-smi -L`. The query shows only whole cards."""
    block = re.search(rf"^GPU {card.selector}:.*\n((?:[ \t]+MIG.*\n?)*)", listing, re.M)
    return [
        replace(mig_slice(card, profile), uuid=uuid, selector=uuid)
        for profile, uuid in re.findall(r"MIG (\S+)\s+Device\s+\d+: \(UUID: (\S+)\)", block[1] if block else "")
    ]


def _usable(inventory: Inventory, mask: str | None) -> list[Device]:
    """The devices that CUDA can use. A card with MIG on is not one, and a mask that names it gets its first slice."""
    if mask is None:
        return [device for card, slices in inventory for device in ([card] if slices is None else slices)]
    slices_of = {card.uuid: slices for card, slices in inventory if slices is not None}
    named = visible([device for card, slices in inventory for device in (card, *(slices or ()))], mask)
    return [part for device in named for part in slices_of.get(device.uuid, [device])[:1]]
