"""A cluster's nodes and partitions, as sinfo and scontrol show them."""

import math
import re
from collections.abc import Mapping
from dataclasses import field

from ...base.frozen import frozen_kw_only
from ...base.units import Duration
from .commands import SlurmError, slurm
from .syntax import gres_count, gres_entries, gres_name, parse_gres

# The GRES by which Slurm divides a card among jobs. A node has at most one of them.
SHARING_GRES = ("shard", "mps")

_OUT_OF_SERVICE = ("down", "drain", "fail", "future", "inval")
_RESERVED = ("maint", "reserved")


@frozen_kw_only
class Partition:
    name: str
    is_default: bool
    # up, down, drain or inact.
    state: str
    seconds: float
    # What `scontrol show partition` prints, such as AllowAccounts and MaxNodes.
    rules: Mapping[str, str] = field(compare=False)

    @property
    def takes_jobs(self) -> bool:
        """A partition that is down queues jobs, though it starts none."""
        return self.state in ("up", "down")

    def limit(self, rule: str) -> float:
        text = self.rules.get(rule, "")
        return int(text) if text.isdecimal() and int(text) else math.inf


@frozen_kw_only
class Node:
    """A node as one partition offers it. A node that is in two partitions is listed twice."""

    name: str
    partition: Partition
    state: str
    # Counts by GRES type, which is "" where there is none.
    gpus: tuple[tuple[str, int], ...]
    gres_names: frozenset[str]
    features: tuple[str, ...]
    cpus: int
    # None on a cluster that does not count memory.
    memory_mib: int | None
    # How many shards, or units of MPS, its cards have together.
    card_parts: int = 0

    def is_in_service(self, *, has_reservation: bool) -> bool:
        is_reserved = self.state.startswith(_RESERVED) or self.state.endswith("$")
        return not self.state.startswith(_OUT_OF_SERVICE) and (has_reservation or not is_reserved)

    @property
    def is_responding(self) -> bool:
        return not self.state.endswith("*")


def read_nodes() -> list[Node]:
    listing = slurm("sinfo", "--noheader", "--all", "--Node", "--format=%N|%P|%a|%G|%f|%l|%c|%m|%T")
    rules, nodes = _read_rules(), []
    # A line without a bar is a wrapper's notice, or the heading that SLURM_CLUSTERS adds.
    for line in (line for line in listing.splitlines() if "|" in line):
        try:
            name, starred, available, gres, features, limit, cpus, memory, state = map(str.strip, line.split("|"))
            partition = Partition(
                name=starred.rstrip("*"),
                is_default=starred.endswith("*"),
                state=available,
                seconds=Duration.parse(limit).seconds if limit[:1].isdigit() else math.inf,
                rules=rules.get(starred.rstrip("*"), {}),
            )
            memory_mib = int(memory.rstrip("+"))
            node = Node(
                name=name,
                partition=partition,
                state=state.lower(),
                gpus=tuple(parse_gres(gres).items()),
                gres_names=frozenset(map(gres_name, gres_entries(gres))),
                features=() if features == "(null)" else tuple(features.split(",")),
                cpus=int(cpus.rstrip("+")),
                memory_mib=memory_mib if memory_mib > 1 else None,
                card_parts=sum(gres_count(gres, name) for name in SHARING_GRES),
            )
        except ValueError:
            raise SlurmError(f"sinfo printed {line!r}, which is not understood") from None
        nodes.append(node)
    if not nodes:
        raise SlurmError(f"sinfo lists no nodes. It printed {listing.strip()[-200:]!r}")
    # sinfo's order changes from call to call, and must not decide between partitions that are equally good.
    return sorted(nodes, key=lambda node: (not node.partition.is_default, node.partition.name, node.name))


def _read_rules() -> dict[str, dict[str, str]]:
    shown = slurm("scontrol", "--all", "--oneliner", "show", "partition")
    entries = (dict(re.findall(r"(\w+)=(\S*)", entry)) for entry in re.split(r"(?=\bPartitionName=)", shown))
    return {entry["PartitionName"]: entry for entry in entries if "PartitionName" in entry}
