"""What a cluster has, from sinfo, and where on it a task fits."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ...base.errors import Refusal, suggest
from ...base.units import Duration
from ...hardware.catalog import Card, find_cards, fold
from ...hardware.target import ANY_CARD, GpuRequest, Target, card_id, catalog_target
from ...spec.schema import Resources
from .commands import SlurmError, slurm
from .settings import Settings

_GPU = re.compile(r"(?:gres[/:])?gpu(?::(?P<type>[^:=]+?))?(?::no_consume)?[:=](?P<count>\d+)")


@dataclass(frozen=True, kw_only=True)
class Node:
    """A node as one partition offers it. A node that is in two partitions is listed twice."""

    partition: str
    is_default: bool
    # Counts by GRES type, which is "" where there is none.
    gpus: tuple[tuple[str, int], ...]
    features: tuple[str, ...]
    seconds: float
    cpus: int
    memory_mib: int


@dataclass(frozen=True, kw_only=True)
class Placement:
    partition: str | None = None
    gres: str | None = None
    constraint: str | None = None
    # The partition's time limit.
    seconds: float = math.inf
    # One request can reach nodes with different cards, of which this is the first.
    target: Target = field(compare=False)


def parse_gres(text: str) -> dict[str, int]:
    found = Counter[str]()
    for entry in re.sub(r"\([^)]*\)", "", text).split(","):
        if match := _GPU.fullmatch(entry.strip()):
            found[match["type"] or ""] += int(match["count"])
    return dict(+found)


def read_nodes() -> list[Node]:
    nodes = []
    for line in slurm("sinfo", "--noheader", "--Node", "--format=%N|%P|%a|%G|%f|%l|%c|%m").splitlines():
        try:
            _, partition, state, gres, features, limit, cpus, memory = map(str.strip, line.split("|"))
            node = Node(
                partition=partition.rstrip("*"),
                is_default=partition.endswith("*"),
                gpus=tuple(parse_gres(gres).items()),
                features=tuple(features.split(",")),
                seconds=Duration.parse(limit).seconds if limit[:1].isdigit() else math.inf,
                cpus=int(cpus.rstrip("+")),
                memory_mib=int(memory.rstrip("+")),
            )
        except ValueError:
            raise SlurmError(f"sinfo printed {line!r}, which is not understood") from None
        # A partition that is down still takes jobs.
        nodes += [node] if state in ("up", "down") else []
    # sinfo's order changes from call to call, and must not decide between partitions that are equally good.
    return sorted(nodes, key=lambda node: (not node.is_default, node.partition))


def largest_array() -> int:
    config = slurm("scontrol", "show", "config")
    limits = [int(number) for number in re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config)]
    # Zero turns arrays off.
    return max(1, min(limits, default=1001))


def place(resources: Resources, nodes: Sequence[Node], settings: Settings) -> Placement:
    """Chooses the partition, GRES and constraint for a task. Raises `Refusal` if no node can run it."""
    known = list(dict.fromkeys(node.partition for node in nodes))
    for name in settings.partitions:
        if name not in known:
            raise Refusal(f"the site names the partition {name!r}, which this cluster lacks. {suggest(name, known)}")
    request, has_gpus = resources.gpu, any(node.gpus for node in nodes)
    nodes = [node for node in nodes if not settings.partitions or node.partition in settings.partitions]
    if request.count and not has_gpus and resources.cpu_fallback:
        fallback = replace(catalog_target(request), on_gpu=False, cpu_fallback=True)
        return replace(place(replace(resources, gpu=GpuRequest()), nodes, settings), target=fallback)
    offers = [(node, offer) for node in nodes for offer in _offers(node, request, settings)]
    if not offers:
        raise Refusal(f"the job asks for {request} on a node, and {_inventory(nodes)}")
    memory = resources.memory.mib if resources.memory else 0
    # Memory is 1 on a cluster that does not count it.
    fitting = Counter(
        offer for node, offer in offers if node.cpus >= (resources.cpus or 1) and not 1 < node.memory_mib < memory
    )
    if not (enough := [offer for offer, count in fitting.items() if count >= resources.nodes]):
        raise Refusal(
            f"the job asks for {resources.nodes} x ({resources.cpus or 1} CPUs, {memory} MiB, GPU {request}). "
            f"The nodes with such cards have at most {max(node.cpus for node, _ in offers)} CPUs and "
            f"{max(node.memory_mib for node, _ in offers)} MiB, and {max(fitting.values(), default=0)} in one "
            "partition are large enough. Lower resources.cpus, resources.memory or resources.nodes."
        )
    wanted = resources.time.seconds if resources.time else 0
    preferred = settings.partitions or [node.partition for node in nodes if node.is_default]
    with_gpus = {node.partition for node in nodes if node.gpus}

    def rank(offer: Placement) -> tuple[float, int, bool]:
        place_in_list = preferred.index(str(offer.partition)) if offer.partition in preferred else len(preferred)
        return max(0, wanted - offer.seconds), place_in_list, offer.partition in with_gpus

    return min(enough, key=rank)


def offered_cards(nodes: Sequence[Node], settings: Settings) -> list[str]:
    nodes = [node for node in nodes if not settings.partitions or node.partition in settings.partitions]
    offers = (offer for node in nodes for offer in _offers(node, GpuRequest(ANY_CARD, 1), settings))
    return [name for offer in offers for card in offer.target.cards if (name := card_id(card))]


def _offers(node: Node, request: GpuRequest, settings: Settings) -> Iterator[Placement]:
    """The ways to ask Slurm for the requested cards on this node."""
    base = Placement(partition=node.partition, seconds=node.seconds, target=Target())
    if request.count == 0:
        yield base
    for kind, count in node.gpus if request.count else ():
        feature = next((name for name in node.features if fold(name) == fold(request.card)), None)
        feature = feature or next((name for name in node.features if find_cards(name)), None)
        cards = _cards([kind, feature or "", settings.cards.get(node.partition, node.partition)])
        is_slice = bool(re.search(r"\dg\.\d+gb", kind))
        if count < request.count or (is_slice and (request.count > 1 or request.card == ANY_CARD)):
            continue
        asked = find_cards(request.card)
        matching = [card for card in cards if card in asked] if asked else cards
        is_named = fold(request.card) in (fold(kind), fold(feature or "")) and not (is_slice and kind != request.card)
        if request.card == ANY_CARD or (asked and matching) or (is_named and not (asked and cards)):
            devices = tuple(card.device for card in (matching or asked)[:1]) * request.count
            # The feature is asked for where the type alone would admit other cards.
            is_exact = request.card == ANY_CARD or fold(kind) == fold(request.card) or len(find_cards(kind)) == 1
            yield replace(
                base,
                gres=":".join(filter(None, ["gpu", kind, str(request.count)])),
                constraint=None if is_exact else feature,
                target=Target(cards=devices, device_count=request.count, on_gpu=True),
            )


def _cards(names: Sequence[str]) -> list[Card]:
    """The cards that the first known name allows, narrowed by the later ones where they agree with it."""
    if re.search(r"\dg\.\d+gb", names[0]):
        profile = names[0]
        return list(find_cards(profile) or [card for name in names[1:] for card in find_cards(f"{name}-{profile}")])
    found: list[Card] = []
    for cards in filter(None, map(find_cards, names)):
        found = [card for card in found if card in cards] or found or list(cards)
    return found


def _inventory(nodes: Sequence[Node]) -> str:
    most: dict[tuple[str, str], int] = {}
    for node in nodes:
        for kind, count in node.gpus:
            name = kind or next((feature for feature in node.features if find_cards(feature)), "unnamed GPUs")
            most[name, node.partition] = max(count, most.get((name, node.partition), 0))
    if not most:
        return "the partitions in use have no GPUs. Pass --gpu none, or name another partition in the site file."
    listed = ", ".join(f"{name}:{count} in {partition}" for (name, partition), count in most.items())
    unnamed = " Say which card a partition has with the site's `cards`." if "unnamed GPUs" in listed else ""
    return f"this cluster has {listed}. Pass one of those to --gpu, or `any`.{unnamed}"
