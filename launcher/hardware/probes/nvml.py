"""Prints what NVML knows of each card and its MIG slices, as JSON."""

# pynvml has no annotations.
# mypy: allow-untyped-calls

import json
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import pynvml

from ..device import Device


def _optional(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls an NVML function. Returns None if this card, driver or container does not offer it."""
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        absent = ("NOT_SUPPORTED", "NO_PERMISSION", "NOT_FOUND", "FUNCTION_NOT_FOUND")
        if vars(error)["value"] in (getattr(pynvml, f"NVML_ERROR_{name}") for name in absent):
            return None
        raise


def _memory_mib(handle: object) -> int | None:
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return None if memory is None else int(memory.total) // 2**20


def _card(index: int) -> tuple[dict[str, object], list[dict[str, object]] | None]:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    has_mig = (_optional(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    cores, memory = _optional(pynvml.nvmlDeviceGetNumGpuCores, handle), _memory_mib(handle)
    cores_per_multiprocessor = 64 if major == 7 or (major, minor) in ((6, 0), (8, 0)) else 128
    card = Device(
        name=pynvml.nvmlDeviceGetName(handle),
        arch=f"{major}.{minor}",
        memory_mib=memory,
        unified_memory=memory is None and not has_mig,
        multiprocessors=cores and cores // cores_per_multiprocessor,
        driver=pynvml.nvmlSystemGetDriverVersion(),
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        selector=str(index),
    )
    if not has_mig:
        return asdict(card), None
    places = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    parts = (_optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, place) for place in places)
    return asdict(card), [asdict(_slice(card, part)) for part in parts if part is not None]


def _slice(card: Device, handle: object) -> Device:
    name, uuid = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle)
    attributes = _optional(pynvml.nvmlDeviceGetAttributes, handle)
    return replace(
        card,
        name=name,
        mig=name.rpartition(" ")[2],
        memory_mib=_memory_mib(handle),
        multiprocessors=attributes and attributes.multiprocessorCount,
        uuid=uuid,
        selector=uuid,
    )


if __name__ == "__main__":
    try:
        pynvml.nvmlInit()
        print(json.dumps([_card(index) for index in range(pynvml.nvmlDeviceGetCount())]))
    except pynvml.NVMLError as error:
        sys.exit(str(error))
