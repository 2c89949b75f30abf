"""How much of a card's memory a JAX program can have. docs/checking.md says where the figures come from."""

from collections.abc import Mapping
from contextlib import suppress

from .device import Device

MIB = 2**20

# The fraction of a card's memory that JAX may take. This is lalamo's default, and JAX's own is 0.75.
_FRACTION = 0.95
# What the driver and the contexts leave of a T4 that four tasks share.
_UNKNOWN_CARD_FRACTION = 0.85
_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_DRIVER_MIB = 620
_COLLECTIVES_MIB = 500
_MARGIN = 1.03
_MARGIN_MIB = 64


def with_margin(peak_bytes: int) -> int:
    """A rehearsal's peak, plus a margin for the choices that XLA makes only when it can time kernels on the card."""
    return int(_MARGIN * peak_bytes + _MARGIN_MIB * MIB) if peak_bytes else 0


def context_mib(card: Device, devices: int) -> int:
    """The memory of the CUDA context and libraries. Most of it is a stack for each of the card's threads."""
    return 150 + 5 * (card.multiprocessors or 132) + _COLLECTIVES_MIB * (devices > 1)


def shared_fraction(card: Device | None, share: float) -> float:
    """The part of a card's memory that the arrays of a task with this share may take. Each task has its own context."""
    if card is None or card.memory_mib is None:
        return round(_UNKNOWN_CARD_FRACTION * share, 4)
    return round((share * (card.memory_mib - _DRIVER_MIB) - context_mib(card, 1)) / card.memory_mib, 4)


def room_bytes(card: Device, devices: int, environment: Mapping[str, str]) -> int | None:
    """The memory that one card has for arrays and scratch space. None if the card's size is not known."""
    if card.memory_mib is None:
        return None
    fraction = _FRACTION
    with suppress(StopIteration, ValueError):
        fraction = float(next(filter(None, map(environment.get, _FRACTION_VARIABLES))))
    usable = card.memory_mib - _DRIVER_MIB
    return int(max(0, min(fraction * usable, usable - context_mib(card, devices))) * MIB)
