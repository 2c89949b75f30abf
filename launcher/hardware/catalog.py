"""The cards known by name. A new card is one row of cards.csv, or an entry under `cards` in the site file."""

import csv
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

from ..base import site
from ..base.errors import BadValue
from ..base.frozen import frozen, frozen_kw_only
from ..base.typed import structure
from ..lane import setting
from .device import Device, Vendor

_VENDOR_WORDS = re.compile(r"\((r|tm)\)|nvidia|tesla|geforce|amd|instinct|intel|huawei|ascend|[\s_-]")
_MIG_NAME = re.compile(r"(?P<card>.+?)[\s_-]+(?:mig[\s_-]+)?(?P<profile>(?:\d+c\.)?\d+g\.\d+gb[+\w.-]*)")


@frozen
class Card:
    id: str
    device: Device
    # Several cards may share an alias, as both sizes of the A100 do.
    aliases: tuple[str, ...] = ()
    # The names that the vendor's tools print for it.
    reported_as: tuple[str, ...] = ()
    # Modal's name for it.
    modal: str | None = None
    # The peak rate of a large matrix product in the lanes' dtype: bfloat16, or float32 on a card without that.
    tflops: float | None = None


@frozen_kw_only
class _Entry:
    """A card as it is written in cards.csv or in the site file."""

    vendor: Vendor = Vendor.NVIDIA
    arch: str = setting("the compute capability, as in 8.9, or AMD's gfx name")
    memory_mib: int | None = setting("", None, minimum=1)
    unified_memory: bool = False
    multiprocessors: int | None = setting("", None, minimum=1)
    shared_memory: int | None = setting("", None, minimum=1)
    tflops: float | None = setting("", None, minimum=1e-6)
    modal: str | None = None
    reported_as: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()


@cache
def builtin_cards() -> tuple[Card, ...]:
    builtin = []
    with Path(__file__).with_name("cards.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            entry: dict[str, object] = {name: text for name, text in row.items() if text and name != "card"}
            entry |= {name: row[name].split("|") for name in ("reported_as", "aliases") if row[name]}
            if row["memory_mib"] == "unified":
                entry |= {"memory_mib": None, "unified_memory": True}
            builtin.append(_card(row["card"], structure(_Entry, {"arch": ""} | entry)))
    return tuple(builtin)


@cache
def cards() -> tuple[Card, ...]:
    """The built-in cards and the site's. A site's card replaces a built-in one with the same id."""
    with site.section("cards") as section:
        entries = structure(dict[str, _Entry], section, ("cards",))
        added = [_card(name.lower(), entry) for name, entry in entries.items()]
    return tuple({card.id: card for card in (*builtin_cards(), *added)}.values())


def card_names() -> list[str]:
    return list(dict.fromkeys(name for card in cards() for name in (*card.aliases[:1], card.id)))


@cache
def find_cards(name: str) -> tuple[Card, ...]:
    """The cards that a name can mean. It may end in a MIG profile, as in a100-3g.40gb.

    Only whole names match, so an L4 is not an L40S and an A10 is not an A100.
    """
    matches = tuple(card for card in cards() if fold(name) in map(fold, (card.id, *card.aliases, *card.reported_as)))
    if not matches and (mig := _MIG_NAME.fullmatch(name.lower())):
        profile = mig["profile"]
        return tuple(Card(f"{card.id}-{profile}", mig_slice(card.device, profile)) for card in find_cards(mig["card"]))
    return matches


def same_card(name: str, other: str) -> bool:
    """Whether two names can mean the same card."""
    return fold(name) == fold(other) or not set(find_cards(name)).isdisjoint(find_cards(other))


def fold(name: str) -> str:
    """A card's name without case, separators and vendor's words, for comparing names."""
    # Clusters write a memory size as in v100-32g. That becomes 32gb, but the G of an A10G is left alone.
    return _VENDOR_WORDS.sub("", re.sub(r"(\d[\s_-]\d+g)$", r"\1b", name.lower()))


def mig_slice(card: Device, profile: str) -> Device:
    """One MIG slice of a card. Its memory is the profile's nominal size, a few per cent more than it really has."""
    size = re.search(r"(\d+)gb", profile)
    memory = int(size[1]) * 1024 if size else None
    name = f"{card.name} MIG {profile}"
    return replace(card, name=name, mig=profile, memory_mib=memory, unified_memory=False, multiprocessors=None)


def with_catalog_facts(device: Device) -> Device:
    """Fills in from the catalog the facts that a probe could not give.

    Shared memory depends only on the architecture, so a card that is not in the catalog gets it too.
    """
    same_name = [card.device for card in find_cards(device.name)]
    arch = device.arch or next((known.arch for known in same_name), "")
    catalog = [card.device for card in cards()]
    same_arch = [known for known in catalog if arch and (known.vendor, known.arch) == (device.vendor, arch)]
    return replace(
        device,
        arch=arch,
        multiprocessors=device.multiprocessors or next((known.multiprocessors for known in same_name), None),
        shared_memory=device.shared_memory or next((known.shared_memory for known in (*same_name, *same_arch)), None),
    )


def _card(card_id: str, entry: _Entry) -> Card:
    if entry.vendor == Vendor.NVIDIA and not re.fullmatch(r"\d+\.\d", entry.arch):
        raise BadValue(("cards", card_id, "arch"), f"{entry.arch!r} is not a compute capability. Write it as 8.9.")
    if ":" in card_id or "," in card_id or card_id in ("any", "none", "auto", "cpu"):
        raise BadValue(("cards", card_id), "--gpu would read this name as something else. Rename the card.")
    device = Device(
        name=next(iter(entry.reported_as), card_id),
        vendor=entry.vendor,
        arch=entry.arch.partition(":")[0],
        memory_mib=entry.memory_mib,
        unified_memory=entry.unified_memory,
        multiprocessors=entry.multiprocessors,
        shared_memory=entry.shared_memory,
    )
    return Card(card_id, device, entry.aliases, entry.reported_as, entry.modal, entry.tflops)
