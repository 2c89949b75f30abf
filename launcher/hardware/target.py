"""Turns a request for cards, such as `h100:2`, into a target: the devices that the task will run on."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from ..base.errors import Refusal, suggest
from ..base.frozen import frozen, frozen_kw_only
from .catalog import card_names, find_cards, same_card
from .device import Device, Vendor

ANY_CARD = "any"
NO_CARD = "none"
AUTO_CARD = "auto"

_MAX_DEVICES = 1024
# A bare number up to this is a count of any cards. A larger one, such as 4090, is a card's name.
_MAX_BARE_COUNT = 64
_DECIMAL = re.compile(r"[0-9]*\.[0-9]+")
_SMALLEST_SHARE = 0.01


@frozen
class GpuRequest:
    """A card's name and a count. The name is not looked up, as a machine may have a card that the catalog lacks."""

    card: str = NO_CARD
    count: int = 0
    # Below 1, the part of its one card that the task takes, as in `t4:0.25`.
    share: float = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        card, colon, count = (part.strip() for part in text.lower().partition(":"))
        if card in (NO_CARD, "0") and not colon:
            return cls()
        if card.isdecimal() and not colon and int(card) <= _MAX_BARE_COUNT:
            return cls(ANY_CARD, int(card))
        if _DECIMAL.fullmatch(card) and not colon:
            card, count = ANY_CARD, card
        if card in ("", NO_CARD):
            raise ValueError(f"{text!r} names no card. Write t4, h100:2, any or none.")
        if _DECIMAL.fullmatch(count):
            if not _SMALLEST_SHARE <= float(count) <= 1:
                fix = f"Write {card}:0.25 for a quarter of one, or {card}:2 for two."
                raise ValueError(
                    f"{count!r} is neither a number of cards nor a share from {_SMALLEST_SHARE} to 1. {fix}"
                )
            return cls(card, 1, float(count))
        if colon and not (count.isdecimal() and 1 <= int(count) <= _MAX_DEVICES):
            raise ValueError(f"{count!r} is not a number of cards. Write {card}:2 for two.")
        return cls(card, int(count or 1))

    def __str__(self) -> str:
        if self.share < 1:
            return f"{self.card}:{self.share}"
        return self.card if self.count <= 1 else f"{self.card}:{self.count}"

    def matching(self, devices: Sequence[Device]) -> list[Device]:
        """The devices that can serve the request. One process can use only one vendor's cards, or one MIG slice."""
        named = [device for device in devices if self.card == ANY_CARD or same_card(self.card, device.name)]
        return [device for device in named if device.vendor == named[0].vendor and not (device.mig and self.count > 1)]


class UnknownCard(Refusal):
    """Neither the catalog nor the machine knows the name, so it is probably a typing mistake."""

    exit_status = 2

    def __init__(self, name: str) -> None:
        hint = suggest(name, [*card_names(), ANY_CARD, NO_CARD])
        if name == AUTO_CARD or "," in name:
            hint = "Only the --gpu of `run`, `plan` and `check` can choose among cards."
        super().__init__(f"unknown card {name!r}. {hint}")


@frozen_kw_only
class Target:
    """What a task runs on. The rules follow `cards`, even when CPU devices or other cards do the work for them."""

    cards: tuple[Device, ...] = ()
    device_count: int = 1
    on_gpu: bool = False
    # A GPU was asked for, and there is none.
    cpu_fallback: bool = False
    # The machine's real cards, when `launch exec --gpu` asks for the settings of a different card.
    stand_ins: tuple[Device, ...] = ()
    # No card was named and none was found. No card is hidden from the job, as there may be one that no probe knows.
    unrestricted: bool = False
    # Below 1, the part of its one card that the task has.
    share: float = 1

    @property
    def real_cards(self) -> tuple[Device, ...]:
        """The cards that the job really computes on. They decide the drivers, wheels and visibility masks."""
        return (self.stand_ins or self.cards) if self.on_gpu else ()

    @property
    def vendor(self) -> Vendor | None:
        """The vendor of the real cards, if they are known."""
        return next((card.vendor for card in self.real_cards), None)

    def __str__(self) -> str:
        settings = f" under a {self.cards[0].name}'s settings" if self.cards else ""
        if self.stand_ins:
            return describe_devices(self.stand_ins) + settings
        if self.on_gpu and self.share < 1:
            return f"{self.share} x {self.cards[0].name if self.cards else 'any GPU'}"
        if self.on_gpu:
            return describe_devices(self.cards) or f"{self.device_count} x any GPU"
        processor = "CPU" if self.device_count == 1 else f"{self.device_count} CPU devices"
        return f"{processor}{settings} (no GPU here)" if self.cpu_fallback else processor


def describe_devices(devices: Sequence[Device]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in Counter(device.name for device in devices).items())


def card_id(device: Device) -> str | None:
    return next((card.id for card in find_cards(device.name)), None)


def catalog_target(request: GpuRequest) -> Target:
    """The target that the request would get on a machine that has the card."""
    if request.card not in (ANY_CARD, NO_CARD) and not find_cards(request.card):
        raise UnknownCard(request.card)
    cards = tuple(card.device for card in find_cards(request.card)[:1]) * request.count
    return Target(cards=cards, device_count=max(1, request.count), on_gpu=request.count > 0, share=request.share)


def choose_target(request: GpuRequest, devices: Sequence[Device], *, cpu_fallback: bool) -> Target:
    """The target for a task on a machine with these devices. Refuses if they cannot serve the request."""
    if request.count == 0:
        return Target()
    matching = request.matching(devices)
    if len(matching) >= request.count:
        cards = tuple(matching[: request.count])
        return Target(cards=cards, device_count=request.count, on_gpu=True, share=request.share)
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
    return replace(catalog_target(request), on_gpu=False, cpu_fallback=True)


def target_here(request: GpuRequest | None, devices: Sequence[Device]) -> Target:
    """The target for `launch exec`: every visible card, or the named card's settings on whatever is here."""
    usable = GpuRequest(ANY_CARD, 2).matching(devices) or devices[:1]
    if request is None:
        return Target(cards=tuple(usable), device_count=len(usable) or 1, on_gpu=bool(usable), unrestricted=not usable)
    if not devices or len(request.matching(devices)) >= request.count:
        return choose_target(request, devices, cpu_fallback=True)
    named = catalog_target(request)
    stand_ins = choose_target(GpuRequest(ANY_CARD, request.count), devices, cpu_fallback=False).cards
    return replace(named, stand_ins=stand_ins)
