"""The ways to ask one partition for a card, so that Slurm can give no other."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ...base.frozen import frozen_kw_only
from ...hardware.catalog import find_cards, fold
from ...hardware.target import ANY_CARD, GpuRequest, Target
from .cards import Gpus, card_features, memory_mib, read_label
from .nodes import SHARING_GRES, Node


@frozen_kw_only
class Offer:
    # The nodes that the request reaches.
    nodes: tuple[Node, ...]
    target: Target
    gres: str | None = None
    constraint: str | None = None
    # Nodes with other cards, which neither the GRES type nor a feature keeps away.
    exclude: tuple[str, ...] = ()
    # False if the cluster's names also fit another model of the card, with no less memory.
    is_certain: bool = True


def find_offers(request: GpuRequest, gpus_of: Mapping[Node, Sequence[Gpus]]) -> Iterator[Offer]:
    """`gpus_of` has all of the partition's nodes. One that is drained now may be back before the job starts."""
    if request.count == 0:
        yield Offer(nodes=tuple(gpus_of), target=Target())
        return
    if request.share < 1:
        for whole in find_offers(replace(request, share=1), gpus_of):
            yield from _shared_offers(whole, request, gpus_of)
        return
    for kind in dict.fromkeys(gpus.kind for each in gpus_of.values() for gpus in each):
        # A request without a type can get cards of any type.
        reached = {
            node: own
            for node, each in gpus_of.items()
            for own in [[gpus for gpus in each if not kind or gpus.kind == kind]]
            if kind is None or sum(gpus.count or 0 for gpus in own) >= request.count
        }
        for is_certain in (True, False):
            right = {
                node: own
                for node, own in reached.items()
                if own and all(_serves(gpus, request, for_certain=is_certain) for gpus in own)
            }
            if any(gpus.kind == kind for own in right.values() for gpus in own):
                yield _offer(request, kind, right, [node for node in reached if node not in right], is_certain)


def _shared_offers(whole: Offer, request: GpuRequest, gpus_of: Mapping[Node, Sequence[Gpus]]) -> Iterator[Offer]:
    """The parts are asked for without a type, which most sites do not give them. So other cards' nodes are excluded."""
    for name in SHARING_GRES:
        sharing = [node for node in gpus_of if name in node.gres_names]
        right = [node for node in sharing if node in whole.nodes and node.gpus]
        if right := [node for node in right if len(node.gpus) == 1 or request.card == ANY_CARD]:
            per_card = max(node.card_parts / sum(count for _, count in node.gpus) for node in right)
            yield replace(
                whole,
                nodes=tuple(right),
                target=replace(whole.target, share=request.share),
                gres=f"{name}:{math.ceil(round(request.share * per_card, 6))}",
                exclude=tuple(node.name for node in sharing if node not in right),
            )


def _serves(gpus: Gpus, request: GpuRequest, *, for_certain: bool) -> bool:
    # A process can use only one MIG slice.
    if gpus.is_slice and (request.count > 1 or request.card == ANY_CARD):
        return False
    asked = find_cards(request.card)
    if not asked:
        return request.card == ANY_CARD or fold(request.card) in gpus.names
    if set(gpus.cards).isdisjoint(asked):
        return False
    if for_certain:
        return set(gpus.cards) <= set(asked)
    return memory_mib(gpus.cards[0]) >= min(map(memory_mib, asked))


def _offer(
    request: GpuRequest, kind: str | None, right: Mapping[Node, Sequence[Gpus]], wrong: Sequence[Node], is_certain: bool
) -> Offer:
    asked, of_type, first = find_cards(request.card), read_label(kind or "").cards, next(iter(right))
    is_type_enough = request.card == ANY_CARD or fold(kind or "") == fold(request.card)
    is_type_enough |= bool(of_type) and set(of_type) <= set(asked)
    # Features come before a list of nodes, as they also hold for nodes that are added while the job waits.
    telling = [*card_features(first), *(name for name in first.features if fold(name).endswith(fold(request.card)))]
    features = [name for name in dict.fromkeys(telling) if all(name in node.features for node in right)]
    features = [] if is_type_enough and not wrong else features
    possible = [card for own in right.values() for gpus in own for card in gpus.cards if not asked or card in asked]
    # The job is planned for the smallest card that it may get.
    cards = [min(possible or asked, key=memory_mib).device] if possible or asked else []
    return Offer(
        nodes=tuple(right),
        target=Target(cards=tuple(cards) * request.count, device_count=request.count, on_gpu=True),
        gres=None if kind is None else ":".join(filter(None, ["gpu", kind, str(request.count)])),
        constraint="&".join(features) or None,
        exclude=tuple(node.name for node in wrong if set(features) <= set(node.features)),
        is_certain=is_certain,
    )
