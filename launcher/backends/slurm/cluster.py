"""Where on a cluster a task can run, and what to ask Slurm for so that it runs there."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import field, replace

from ...base.errors import Refusal, suggest
from ...base.frozen import frozen_kw_only
from ...hardware.target import ANY_CARD, GpuRequest, Target, card_id, catalog_target
from ...spec.schema import Resources
from .access import User
from .cards import Gpus, find_gpus
from .commands import slurm
from .nodes import Node, Partition, read_nodes
from .offers import Offer, find_offers
from .options import Options, merge_options
from .settings import Settings
from .syntax import both, expand_hosts, gres_entries, gres_name, satisfies

__all__ = ["Node", "Placement", "largest_array", "offered_cards", "place", "read_nodes"]

# A job that states no time stays out of partitions with a shorter limit, which are meant for debugging.
_SHORT_SECONDS = 3600

type _GpusByNode = Mapping[Node, Sequence[Gpus]]


@frozen_kw_only
class Placement:
    partition: str | None = None
    gres: str | None = None
    constraint: str | None = None
    exclude: str | None = None
    # The partition's time limit.
    seconds: float = math.inf
    # One request can reach nodes with different cards, of which this is the smallest.
    target: Target = field(compare=False)
    # The rest of the request. None if the cluster was not asked.
    options: Options | None = field(default=None, compare=False)

    @property
    def notes(self) -> list[str]:
        return self.options.notes if self.options else []


@frozen_kw_only
class _Candidate:
    partition: Partition
    offer: Offer
    # Why the job would wait there for an administrator.
    outage: str | None
    # Slurm may refuse the job, or its nodes do not answer.
    is_doubtful: bool


def largest_array() -> int:
    config = slurm("scontrol", "show", "config")
    limits = [int(number) for number in re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config)]
    # Zero turns arrays off.
    return max(1, min(limits, default=1001))


def place(resources: Resources, nodes: Sequence[Node], settings: Settings) -> Placement:
    """Chooses the partition, GRES and constraint for a task. Raises `Refusal` if no partition can run it."""
    gpus_of = find_gpus(nodes, settings.cards)
    if resources.gpu.count and resources.cpu_fallback and not any(gpus_of.values()):
        fallback = replace(catalog_target(resources.gpu), on_gpu=False, cpu_fallback=True)
        return replace(place(replace(resources, gpu=GpuRequest()), nodes, settings), target=fallback)
    options = merge_options(resources, settings)
    options.notes += _unknown_keys(settings.cards, nodes)
    try:
        return _place(resources, gpus_of, options)
    except Refusal:
        if not options.is_from_environment("constraint"):
            raise
    options.set_aside("constraint", "no node that can run the job has it")
    return _place(resources, gpus_of, options)


def offered_cards(nodes: Sequence[Node], settings: Settings) -> list[str]:
    """The cards that a job could get now."""
    gpus_of = find_gpus(nodes, settings.cards)
    resources = Resources(gpu=GpuRequest(ANY_CARD, 1))
    options = merge_options(resources, settings)
    candidates, _ = _candidates(resources, _partitions(gpus_of, options), options)
    usable = (node for each in candidates for node in each.offer.nodes)
    smallest = (gpus.cards[0] for node in usable for gpus in gpus_of[node] if gpus.cards and not gpus.is_slice)
    return list(dict.fromkeys(name for card in smallest if (name := card_id(card.device))))


def _place(resources: Resources, gpus_of: _GpusByNode, options: Options) -> Placement:
    partitions = _partitions(gpus_of, options)
    candidates, reasons = _candidates(resources, partitions, options)
    if not candidates and not reasons and resources.gpu.share < 1:
        whole = replace(resources, gpu=replace(resources.gpu, share=1))
        # This raises if the cluster lacks the card itself.
        _place(whole, gpus_of, options)
        raise Refusal(
            f"the job asks for {resources.gpu}, and this cluster does not divide that card: no node that has only such "
            f"cards has a `shard` or `mps` GRES. Pass --gpu {whole.gpu} for a whole one."
        )
    if not candidates and not reasons:
        raise Refusal(f"the job asks for {resources.gpu} on a node, and {_inventory(partitions)}")
    if not candidates:
        raise Refusal(
            f"no partition can run {resources.nodes} x ({options.cpus} CPUs, {options.memory_mib} MiB, "
            f"GPU {resources.gpu}). " + " ".join(f"{name}: {reason}." for name, reason in reasons.items())
        )
    wanted = resources.time.seconds if resources.time else options.seconds or 0
    preferred = options.preferred

    def rank(candidate: _Candidate) -> tuple[float, ...]:
        partition = candidate.partition
        has_gpus = [bool(gpus) and not resources.gpu.count for gpus in partitions[partition].values()]
        return (
            bool(candidate.outage),
            candidate.is_doubtful,
            max(0, wanted - partition.seconds) if wanted < math.inf else -partition.seconds,
            not candidate.offer.is_certain,
            all(has_gpus),
            preferred.index(partition.name) if partition.name in preferred else len(preferred),
            not partition.is_default,
            not wanted and partition.seconds < _SHORT_SECONDS,
            any(has_gpus),
        )

    chosen = min(candidates, key=rank)
    partition, offer = chosen.partition, chosen.offer
    if chosen.outage:
        options.notes.append(f"the job will wait in {partition.name}: {chosen.outage}.")
    if preferred and partition.name not in preferred:
        options.notes.append(f"SBATCH_PARTITION ({','.join(preferred)}) is not used: {partition.name} suits the job.")
    if offer.target.on_gpu and offer.gres is None:
        # With no GRES, only a node to itself keeps other jobs off the job's cards.
        options.values.setdefault("exclusive", "true")
    if all(node.memory_mib is None for node in offer.nodes):
        # Slurm takes such a node to have 1 MiB, and would reject the job.
        options.values |= dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), "false")
    return Placement(
        partition=partition.name,
        gres=offer.gres,
        constraint=both(options.get("constraint"), offer.constraint),
        exclude=",".join(filter(None, [options.get("exclude"), *offer.exclude])) or None,
        seconds=partition.seconds,
        target=offer.target,
        options=options,
    )


def _partitions(gpus_of: _GpusByNode, options: Options) -> Mapping[Partition, _GpusByNode]:
    """The partitions that the site lets us use, each with its nodes. A hidden one is used only by name."""
    known = list(dict.fromkeys(node.partition.name for node in gpus_of))
    for name in options.partitions:
        if name not in known:
            raise Refusal(f"the site names the partition {name!r}, which this cluster lacks. {suggest(name, known)}")
    found: dict[Partition, dict[Node, Sequence[Gpus]]] = defaultdict(dict)
    for node, gpus in gpus_of.items():
        is_hidden = node.partition.rules.get("Hidden") == "YES" and not node.partition.is_default
        if node.partition.name in options.preferred or not (options.partitions or is_hidden):
            found[node.partition][node] = gpus
    return found


def _candidates(
    resources: Resources, partitions: Mapping[Partition, _GpusByNode], options: Options
) -> tuple[list[_Candidate], dict[str, str]]:
    """The ways to run the job, and why each other partition with the card is out."""
    user = User(options.get("account"), options.get("qos"), options.get("reservation"))
    candidates, reasons = [], {}
    for partition, gpus_of in partitions.items():
        for offer in find_offers(resources.gpu, gpus_of):
            fitting, reason = _fitting_nodes(offer.nodes, resources.nodes, options)
            barrier = user.barrier(partition)
            if reason := (barrier.reason if barrier and barrier.is_certain else None) or reason:
                reasons[partition.name] = reason
                continue
            working = [node for node in fitting if node.is_in_service(has_reservation=bool(options.get("reservation")))]
            outage = "it is down" if partition.state == "down" else None
            if len(working) < resources.nodes:
                states = ", ".join(sorted({node.state for node in set(fitting) - set(working)}))
                outage = f"{len(fitting) - len(working)} of its {len(fitting)} nodes that fit are {states}"
            is_named = partition.name in options.partitions
            if outage and not is_named:
                reasons[partition.name] = f"{outage} (to wait for it, name it as the site's `partition`)"
                continue
            is_doubtful = bool(barrier) or sum(node.is_responding for node in working) < resources.nodes
            offer = replace(offer, nodes=tuple(fitting))
            candidates.append(_Candidate(partition=partition, offer=offer, outage=outage, is_doubtful=is_doubtful))
    return candidates, reasons


def _fitting_nodes(nodes: Sequence[Node], count: int, options: Options) -> tuple[list[Node], str | None]:
    """Those of a partition's nodes that could ever run the job, or the reason why there are too few."""
    partition = nodes[0].partition
    if not partition.takes_jobs:
        return [], f"it is {'draining' if partition.state == 'drain' else 'inactive'}, and takes no jobs"
    if count > partition.limit("MaxNodes"):
        return [], f"a job may have at most {partition.limit('MaxNodes')} nodes (lower resources.nodes)"
    if count < partition.limit("MinNodes") < math.inf:
        return [], f"a job must have at least {partition.limit('MinNodes')} nodes"
    excluded, listed = (expand_hosts(options.get(name) or "") for name in ("exclude", "nodelist"))
    # A value with a slash is the name of a file, which only sbatch reads.
    is_listed = len(listed) >= count and "/" not in (options.get("nodelist") or "")
    needed = set(map(gres_name, gres_entries(options.get("gres") or "")))
    for name, allowed in (
        ("exclude", {node for node in nodes if node.name not in excluded}),
        ("nodelist", {node for node in nodes if node.name in listed or not is_listed}),
        ("constraint", {node for node in nodes if satisfies(node.features, options.get("constraint") or "")}),
        ("gres", {node for node in nodes if needed <= node.gres_names}),
    ):
        if not (nodes := [node for node in nodes if node in allowed]):
            return [], f"{options.sources[name]} ({options.get(name)}) leaves none of its nodes that fit"
    if not (fitting := [node for node in nodes if _cpus(node) >= options.cpus]):
        return [], f"a node has at most {max(map(_cpus, nodes))} CPUs for a job (lower resources.cpus)"
    if not (large := [node for node in fitting if _memory_mib(node) >= options.memory_mib]):
        return [], f"a node has at most {max(map(_memory_mib, fitting))} MiB for a job (lower resources.memory)"
    return large, None if len(large) >= count else f"only {len(large)} of its nodes would do (lower resources.nodes)"


def _cpus(node: Node) -> float:
    return min(node.cpus, node.partition.limit("MaxCPUsPerNode"))


def _memory_mib(node: Node) -> float:
    """Over MaxMemPerCPU, Slurm gives the job more CPUs."""
    limit = node.partition.limit
    return min(node.memory_mib or math.inf, limit("MaxMemPerNode"), limit("MaxMemPerCPU") * _cpus(node))


def _unknown_keys(described: Mapping[str, str], nodes: Sequence[Node]) -> list[str]:
    names = {name for node in nodes for name in (node.name, node.partition.name, *node.features, *dict(node.gpus))}
    return [
        f"the site's cards.{key} is not used: the cluster has no such partition, node, feature or GRES type."
        for key in described
        if names.isdisjoint({key, *expand_hosts(key)})
    ]


def _inventory(partitions: Mapping[Partition, _GpusByNode]) -> str:
    most: dict[tuple[str, str], int] = {}
    is_vague = False
    for partition, gpus_of in partitions.items():
        for gpus in (gpus for each in gpus_of.values() for gpus in each if partition.takes_jobs):
            cards = " or ".join(card.id for card in gpus.cards)
            name = gpus.kind or cards or "unnamed GPUs"
            name += f" ({cards})" if gpus.kind and cards not in ("", name) and len(gpus.cards) > 1 else ""
            most[name, partition.name] = max(gpus.count or 0, most.get((name, partition.name), 0))
            is_vague |= len(gpus.cards) != 1
    describe = "Where the cluster's names do not say which card a node has, say it with the site's `cards`."
    if not most:
        return f"the partitions in use have no GPUs. Pass --gpu none, or name another partition. {describe}"
    listed = ", ".join(f"{name}{f':{count}' if count else ''} in {where}" for (name, where), count in most.items())
    return f"this cluster has {listed}. Pass one of those to --gpu, or `any`. {describe * is_vague}".strip()
