"""The cards known by name. A new card is one row of cards.csv."""

import csv
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .device import Device


@dataclass(frozen=True)
class Card:
    id: str
    device: Device
    # Several cards share an alias, as both sizes of the A100 do.
    aliases: tuple[str, ...]
    reported_as: tuple[str, ...]


@cache
def cards() -> tuple[Card, ...]:
    with Path(__file__).with_name("cards.csv").open(newline="") as file:
        return tuple(map(_card, csv.DictReader(file)))


def card_names() -> list[str]:
    return list(dict.fromkeys(name for card in cards() for name in (*card.aliases, card.id)))


@cache
def find_cards(name: str) -> tuple[Card, ...]:
    """Whole names only: an L4 is not an L40S, nor an A10 an A100."""
    return tuple(card for card in cards() if _fold(name) in map(_fold, (card.id, *card.aliases, *card.reported_as)))


def _fold(name: str) -> str:
    return re.sub(r"nvidia|tesla|geforce|[\s_-]", "", name.lower())


def _card(row: dict[str, str]) -> Card:
    reported_as = tuple(row["reported_as"].split("|"))
    device = Device(name=reported_as[0], arch=row["arch"], memory_mib=int(row["memory_mib"] or 0) or None)
    return Card(row["card"], device, tuple(filter(None, row["aliases"].split("|"))), reported_as)
