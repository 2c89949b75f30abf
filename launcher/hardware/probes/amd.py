"""AMD cards, through amd-smi, or through rocm-smi where that fails."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...base.programs import ProbeError, ask, reading
from ..device import Device, Vendor
from .masks import HIP_MASKS, MASKS, hides_all, visible

_INTEGRATED = ("gfx902", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1103", "gfx1150", "gfx1151", "gfx1152")
_MIB_IN = {"B": 2**-20, "KB": 2**-10, "MB": 1, "GB": 2**10}


def probe(environment: Mapping[str, str], timeout: float) -> Sequence[Device]:
    hip_mask = next((environment[name] for name in HIP_MASKS if name in environment), None)
    if hides_all(hip_mask):
        return ()
    problems = []
    for command, parse in (
        (["amd-smi", "static", "--json"], _from_amd_smi),
        (["rocm-smi", "--showproductname", "--showmeminfo", "vram", "--json"], _from_rocm_smi),
    ):
        if shutil.which(command[0], path=environment.get("PATH")):
            try:
                with reading(ask(command, environment, timeout)) as output:
                    # Warnings can come before the document, and keys vary in case between releases.
                    start = re.search(r"^\s*[\[{]", output, re.M)
                    cards = parse(json.loads(output[start.start() if start else 0 :], object_hook=_lower_keys))
            except ProbeError as error:
                problems.append(str(error))
            else:
                return _visible(cards, environment.get(MASKS[Vendor.AMD]), hip_mask)
    if problems:
        raise ProbeError("; ".join(problems))
    return ()


def _lower_keys(mapping: dict[str, object]) -> dict[str, object]:
    return {key.lower(): value for key, value in mapping.items() if value != "N/A"}


def _card(index: int, name: str, arch: str, memory_mib: float | None) -> Device:
    arch = arch.partition(":")[0]
    return Device(
        name=name,
        vendor=Vendor.AMD,
        arch=arch,
        memory_mib=None if memory_mib is None else int(memory_mib),
        unified_memory=arch in _INTEGRATED,
        uuid=f"amd-{index}",
        selector=str(index),
    )


def _from_amd_smi(document: Any) -> list[Device]:
    cards = []
    for entry in document["gpu_data"] if isinstance(document, dict) else document:
        asic, size, driver = entry["asic"], entry.get("vram", {}).get("size"), entry.get("driver", {})
        value, unit = size.split() if isinstance(size, str) else (size["value"], size["unit"]) if size else (0, "MB")
        memory_mib = float(value) * _MIB_IN[unit] or None
        card = _card(int(entry["gpu"]), asic["market_name"], asic.get("target_graphics_version", ""), memory_mib)
        multiprocessors = int(asic.get("num_compute_units", 0)) or None
        version = driver.get("version") or driver.get("driver_version")
        cards.append(replace(card, multiprocessors=multiprocessors, driver=version))
    return cards


def _from_rocm_smi(document: Any) -> list[Device]:
    cards = []
    for key, entry in document.items():
        if key.startswith("card"):
            name = entry.get("card series") or entry["card model"]
            memory_mib = int(entry["vram total memory (b)"]) / 2**20
            cards.append(_card(int(key.removeprefix("card")), name, entry.get("gfx version", ""), memory_mib))
    return cards


def _visible(cards: Sequence[Device], rocr_mask: str | None, hip_mask: str | None) -> Sequence[Device]:
    """Applies ROCR_VISIBLE_DEVICES, and then HIP's mask, whose indices count the cards that remain."""
    if rocr_mask is None and hip_mask is None:
        # The tools also list a CPU's integrated graphics, which nobody wants when there is a real card too.
        return [card for card in cards if not card.unified_memory] or cards
    if "GPU-" in f"{rocr_mask}{hip_mask}":
        raise ProbeError("a mask names AMD cards by UUID, and launch reads only their indices")
    remaining = visible(cards, rocr_mask)
    # Slurm sets both masks to the same indices and means the same cards. The rule rocm-masks corrects that for HIP.
    if hip_mask is None or hip_mask == rocr_mask:
        return remaining
    renumbered = [replace(card, selector=str(place)) for place, card in enumerate(remaining)]
    return [remaining[int(str(card.selector))] for card in visible(renumbered, hip_mask)]
