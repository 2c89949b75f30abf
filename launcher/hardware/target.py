"""From the cards that a task asks for to the ones that it runs on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ..base.errors import Refusal, suggest
from .catalog import card_names, find_cards, same_card
from .device import Device, Vendor

ANY_CARD = "any"
NO_CARD = "none"
AUTO_CARD = "auto"

_MOST_DEVICES = 1024
# A larger bare number is a card, as 4090 is.
_MOST_UNNAMED = 64


@dataclass(frozen=True)
class GpuRequest:
    """Parsing does not look the name up, since a probe or a cluster may know a card that the catalog lacks."""

    card: str = NO_CARD
    count: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        card, colon, count = (part.strip() for part in text.lower().partition(":"))
        if card in (NO_CARD, "0") and not colon:
            return cls()
        if card.isdecimal() and not colon and int(card) <= _MOST_UNNAMED:
            return cls(ANY_CARD, int(card))
        if card in ("", NO_CARD):
            raise ValueError(f"{text!r} names no card. Write t4, h100:2, any or none.")
        if colon and not (count.isdecimal() and 1 <= int(count) <= _MOST_DEVICES):
            raise ValueError(f"{count!r} is not a number of cards. Write {card}:2 for two.")
        return cls(card, int(count or 1))

    def __str__(self) -> str:
        return self.card if self.count <= 1 else f"{self.card}:{self.count}"

    def matching(self, devices: Sequence[Device]) -> list[Device]:
        """One process can use one vendor's cards, or one MIG slice."""
        found = [device for device in devices if self.card == ANY_CARD or same_card(self.card, device.name)]
        return [device for device in found if device.vendor == found[0].vendor and not (device.mig and self.count > 1)]


class UnknownCard(Refusal):
    """Neither the catalog nor the machine knows the name, so it is likely a slip."""

    exit_status = 2

    def __init__(self, name: str) -> None:
        hint = suggest(name, [*card_names(), ANY_CARD, NO_CARD])
        if name == AUTO_CARD or "," in name:
            hint = "Only the --gpu of `run`, `plan` and `check` can choose among cards."
        super().__init__(f"unknown card {name!r}. {hint}")


@dataclass(frozen=True, kw_only=True)
class Target:
    """`cards` decide the numeric settings, also where CPU devices or other cards stand in for them."""

    cards: tuple[Device, ...] = ()
    device_count: int = 1
    on_gpu: bool = False
    # A GPU was asked for, and there is none.
    cpu_fallback: bool = False
    # The cards that are here, where `exec --gpu` names others.
    stand_ins: tuple[Device, ...] = ()
    # No card was named and none was found. Nothing is hidden, as there may be one that no probe knows.
    unrestricted: bool = False

    @property
    def real_cards(self) -> tuple[Device, ...]:
        """What the job computes on, which decides drivers, wheels and masks."""
        return (self.stand_ins or self.cards) if self.on_gpu else ()

    @property
    def vendor(self) -> Vendor | None:
        """Of the real cards, if they are known."""
        return next((card.vendor for card in self.real_cards), None)

    def __str__(self) -> str:
        settings = f" under a {self.cards[0].name}'s settings" if self.cards else ""
        if self.stand_ins:
            return describe_devices(self.stand_ins) + settings
        if self.on_gpu:
            return describe_devices(self.cards) or f"{self.device_count} x any GPU"
        processor = "CPU" if self.device_count == 1 else f"{self.device_count} CPU devices"
        return f"{processor}{settings} (no GPU here)" if self.cpu_fallback else processor


def describe_devices(devices: Sequence[Device]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in Counter(device.name for device in devices).items())


def card_id(device: Device) -> str | None:
    return next((card.id for card in find_cards(device.name)), None)


def catalog_target(request: GpuRequest) -> Target:
    """The request as it would be met on a machine that has the card."""
    if request.card not in (ANY_CARD, NO_CARD) and not find_cards(request.card):
        raise UnknownCard(request.card)
    cards = tuple(card.device for card in find_cards(request.card)[:1]) * request.count
    return Target(cards=cards, device_count=max(1, request.count), on_gpu=request.count > 0)


def choose_target(request: GpuRequest, devices: Sequence[Device], *, cpu_fallback: bool) -> Target:
    if request.count == 0:
        return Target()
    matching = request.matching(devices)
    if len(matching) >= request.count:
        return Target(cards=tuple(matching[: request.count]), device_count=request.count, on_gpu=True)
    if devices:
        slices = ", and a process can use only one MIG slice" if devices[0].mig and request.count > 1 else ""
        raise Refusal(
            f"the job asks for {request}, and this machine has {describe_devices(devices)}{slices}. "
            f"Pass --gpu {card_id(devices[0]) or ANY_CARD} to use what is here."
        )
    if not cpu_fallback:
        raise Refusal(
            f"the job asks for {request}, and this machine has no visible GPU. "
            "Set resources.cpu_fallback=true to run it on CPU under that card's settings."
        )
    return Target(cards=catalog_target(request).cards, device_count=request.count, cpu_fallback=True)


def target_here(request: GpuRequest | None, devices: Sequence[Device]) -> Target:
    """For one command: every visible card, or the named card's settings on whatever is here."""
    usable = GpuRequest(ANY_CARD, 2).matching(devices) or devices[:1]
    if request is None:
        return Target(cards=tuple(usable), device_count=len(usable) or 1, on_gpu=bool(usable), unrestricted=not usable)
    if not devices or len(request.matching(devices)) >= request.count:
        return choose_target(request, devices, cpu_fallback=True)
    named = catalog_target(request).cards
    stand_ins = choose_target(GpuRequest(ANY_CARD, request.count), devices, cpu_fallback=False).cards
    return Target(cards=named, device_count=request.count, on_gpu=True, stand_ins=stand_ins)
