"""From the cards that a task asks for to the ones that it runs on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ..errors import Refusal, suggest
from .catalog import card_names, find_cards
from .device import Device

ANY_CARD = "any"
NO_CARD = "none"

_MOST_DEVICES = 1024


@dataclass(frozen=True)
class GpuRequest:
    card: str = NO_CARD
    count: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        card, colon, count = (part.strip() for part in text.lower().partition(":"))
        if card in (NO_CARD, "0") and not colon:
            return cls()
        if card.isdecimal() and not colon and not find_cards(card) and int(card) <= 64:
            return cls(ANY_CARD, int(card))
        if card != ANY_CARD and not find_cards(card):
            raise ValueError(f"unknown card {card!r}. {suggest(card, [*card_names(), ANY_CARD, NO_CARD])}")
        if colon and not (count.isdecimal() and 1 <= int(count) <= _MOST_DEVICES):
            raise ValueError(f"{count!r} is not a number of cards. Write {card}:2 for two.")
        return cls(card, int(count or 1))

    def __str__(self) -> str:
        return self.card if self.count <= 1 else f"{self.card}:{self.count}"

    def matching(self, devices: Sequence[Device]) -> list[Device]:
        if self.card == ANY_CARD:
            return list(devices)
        return [device for device in devices if set(find_cards(device.name)) & set(find_cards(self.card))]


@dataclass(frozen=True, kw_only=True)
class Target:
    """`cards` decide the numeric settings, also where CPU devices stand in for them."""

    cards: tuple[Device, ...] = ()
    device_count: int = 1
    on_gpu: bool = False
    # A GPU was asked for, and there is none.
    cpu_fallback: bool = False

    def __str__(self) -> str:
        if self.on_gpu:
            return describe_devices(self.cards) or f"{self.device_count} x any GPU"
        processor = "CPU" if self.device_count == 1 else f"{self.device_count} CPU devices"
        if not self.cpu_fallback:
            return processor
        settings = f" under a {self.cards[0].name}'s settings" if self.cards else ""
        return f"{processor}{settings} (no GPU here, and cpu_fallback is on)"


def describe_devices(devices: Sequence[Device]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in Counter(device.name for device in devices).items())


def catalog_target(request: GpuRequest) -> Target:
    """The request as it would be met on a machine that has the card."""
    cards = tuple(card.device for card in find_cards(request.card)[:1]) * request.count
    return Target(cards=cards, device_count=max(1, request.count), on_gpu=request.count > 0)


def choose_target(request: GpuRequest, devices: Sequence[Device], *, cpu_fallback: bool) -> Target:
    if request.count == 0:
        return Target()
    matching = request.matching(devices)
    if len(matching) >= request.count:
        return Target(cards=tuple(matching[: request.count]), device_count=request.count, on_gpu=True)
    if devices:
        known = find_cards(devices[0].name)
        raise Refusal(
            f"the job asks for {request}, and this machine has {describe_devices(devices)}. "
            f"Pass --gpu {known[0].id if known else ANY_CARD} to use what is here."
        )
    if not cpu_fallback:
        raise Refusal(
            f"the job asks for {request}, and this machine has no visible NVIDIA GPU. "
            "Set resources.cpu_fallback=true to run it on CPU under that card's settings."
        )
    return Target(cards=catalog_target(request).cards, device_count=request.count, cpu_fallback=True)
