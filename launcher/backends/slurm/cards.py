"""Which cards a node has, from the many ways in which sites name them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from ...base.frozen import frozen, frozen_kw_only
from ...hardware.catalog import Card, find_cards, fold
from .nodes import Node
from .syntax import expand_hosts

_MIG_PROFILE = re.compile(r"(?:\d+c\.)?\d+g\.\d+gb.*")
# What a feature may say beside a card's name or size. With any other word it is about something else, as rack_a10 is.
_ABOUT_A_CARD = re.compile(r"gpus?|sku|type|model|name|card|nvidia|tesla|amd|sxm\d?|pcie?|nvlink|hbm\d?e?|x\d")
_SIZE = re.compile(
    r"(?P<tag>gpu(?:mem(?:ory)?|v?ram)?|vram|gmem|hbm)?(?P<word>mem|memory)?(?P<size>\d+)(?P<unit>gi?b?)?"
)
# Sizes are nominal: an L4 "of 24 GB" has 22.5 GiB.
_SIZE_TOLERANCE = 0.12


@frozen_kw_only
class Gpus:
    """A node's cards of one kind."""

    # The GRES type, which is "" for an untyped GRES and None where there is no GRES.
    kind: str | None
    # Unknown where there is no GRES.
    count: int | None
    # What they may be, the smallest first. Empty if the catalog has no such card.
    cards: tuple[Card, ...]
    # Whatever the cluster and the site file call them, folded.
    names: frozenset[str]
    is_slice: bool = False


@frozen
class Label:
    """What one name says about a card."""

    cards: tuple[Card, ...] = ()
    gigabytes: int | None = None
    # It is a size and no more, such as 32gb, and so could be the node's own memory.
    is_bare_size: bool = False


@cache
def read_label(name: str, *, is_feature: bool = False) -> Label:
    """Reads names such as `a100_80gb`, `GPU_SKU:A100_SXM4`, `GPU_MEM:80GB`, `gpu80` and `gpuA100x4`."""
    if cards := find_cards(name):
        return Label(cards)
    words = re.findall(r"[a-z0-9.]+", re.sub(r"(?<=gpu)(?=[a-z]\d)|(?<=\d)(?=x\d|sxm|pcie)", " ", name.lower()))
    rest = words
    for length, start in ((n, i) for n in range(len(words), 0, -1) for i in range(len(words) - n + 1)):
        run = "-".join(words[start : start + length])
        if not run.isdecimal() and (cards := find_cards(run)):
            rest = words[:start] + words[start + length :]
            break
    # The number goes last, so that 80gb_vram reads as vram_80gb does.
    ordered = sorted(rest, key=lambda word: word[0].isdigit() or word in ("g", "gb"))
    others = "".join(word for word in ordered if not _ABOUT_A_CARD.fullmatch(word))
    if not (size := _SIZE.fullmatch(others)):
        return Label() if is_feature and others else Label(cards)
    is_of_a_gpu = bool(cards or size["tag"] or {"gpu", "hbm"} & set(rest))
    if not is_of_a_gpu and (size["word"] or not size["unit"]):
        return Label()
    gigabytes = int(size["size"])
    if cards and size["unit"] and all(gigabytes * 1024 < memory_mib(card) * (1 - _SIZE_TOLERANCE) for card in cards):
        # Part of a card, as in a100_10gb.
        return Label(gigabytes=gigabytes)
    return Label(tuple(_of_size(cards, [gigabytes])), gigabytes, not is_of_a_gpu)


def memory_mib(card: Card) -> int:
    return card.device.memory_mib or 0


def card_features(node: Node) -> list[str]:
    """The node's features that name a card or its size."""
    return [name for name in node.features if _feature_label(node, name) != Label()]


def find_gpus(nodes: Sequence[Node], described: Mapping[str, str]) -> dict[Node, list[Gpus]]:
    """`described` is the site's `cards`: the card by partition, host list, feature or GRES type."""
    partitions = {node.partition.name for node in nodes}
    with_gres = {node.partition.name for node in nodes if node.gpus}
    specific = {key: card for key, card in described.items() if key not in partitions}
    by_host = {host: card for key, card in specific.items() for host in expand_hosts(key)}
    found: dict[Node, list[Gpus]] = {}
    for node in nodes:
        stated = by_host.get(node.name) or next((specific[name] for name in node.features if name in specific), None)
        of_partition = described.get(node.partition.name)
        found[node] = [
            _identify(node, kind, count, stated or specific.get(kind), of_partition) for kind, count in node.gpus
        ]
        # Where GPUs are a GRES, a node without that GRES has none, whatever its features say.
        is_stated = bool(stated or of_partition)
        if node.partition.name not in with_gres and (is_stated or not with_gres):
            gpus = _identify(node, None, None, stated, of_partition)
            found[node] = [gpus] if gpus.cards or is_stated else []
    return found


def _identify(node: Node, kind: str | None, count: int | None, stated: str | None, of_partition: str | None) -> Gpus:
    """The first name that is a known card counts, and later ones narrow it down where they agree with it."""
    profile = _MIG_PROFILE.search((kind or "").lower())
    own = read_label((kind or "")[: profile.start() if profile else None])
    features = [_feature_label(node, name) for name in node.features]
    # A type such as l40 is a card that the catalog lacks, whatever the partition is called.
    is_other_card = not own.cards and not profile and bool(re.search(r"\d", kind or ""))
    # The node's features cannot be told apart by type, so with several they name none.
    is_alone = bool(profile) or sum(not _MIG_PROFILE.search(other) for other, _ in node.gpus) <= 1
    said = [read_label(stated or ""), own, *features] if own.cards or is_alone else [read_label(stated or "")]
    if stated and own.cards and not is_alone and set(said[0].cards).isdisjoint(own.cards):
        said, stated = said[1:], None
    cards: list[Card] = []
    for label in said:
        cards = _narrow(cards, label.cards)
    sizes = [label.gigabytes for label in said if label.gigabytes]
    for name in (of_partition or "", "" if is_other_card else node.partition.name):
        cards = _narrow(_of_size(cards, sizes), _of_size(read_label(name).cards, sizes) or read_label(name).cards)
        cards = _with_stated_size(cards, sizes) if not stated else cards
    if (own.gigabytes and not own.cards and not stated) or (stated and not said[0].cards):
        cards = []
    if profile:
        cards = [each for card in cards for each in find_cards(f"{card.id}-{profile[0]}")]
    values = [re.split("[:=]", name)[-1] for name in node.features] if is_alone else []
    names = [kind] if profile else [kind, stated, None if kind and cards else of_partition, *values]
    return Gpus(
        kind=kind,
        count=count,
        cards=tuple(sorted(cards, key=memory_mib)),
        names=frozenset(fold(name) for name in names if name),
        is_slice=bool(profile),
    )


def _with_stated_size(cards: list[Card], sizes: Sequence[int]) -> list[Card]:
    """A node that says 40 GB has the A100 of that size, even in a partition that is described as a100-80gb."""
    siblings = (other for card in cards for alias in card.aliases for other in find_cards(alias))
    return list(_sized(cards, sizes)) or list(dict.fromkeys(_sized(list(siblings), sizes))) or cards


def _feature_label(node: Node, name: str) -> Label:
    label = read_label(name, is_feature=True)
    is_of_the_node = label.is_bare_size and _is_about(node.memory_mib or 0, label.gigabytes or 0)
    return Label() if is_of_the_node else label


def _narrow(cards: Sequence[Card], others: Sequence[Card]) -> list[Card]:
    return [card for card in cards if card in others] or list(cards or others)


def _of_size(cards: Sequence[Card], sizes: Sequence[int]) -> list[Card]:
    """All of them if none has such a size, for then the number is something else."""
    return list(_sized(cards, sizes)) or list(cards)


def _sized(cards: Sequence[Card], sizes: Sequence[int]) -> Iterator[Card]:
    return (card for card in cards if any(_is_about(memory_mib(card), size) for size in sizes))


def _is_about(mib: int, gigabytes: int) -> bool:
    return abs(mib - gigabytes * 1024) <= gigabytes * 1024 * _SIZE_TOLERANCE
