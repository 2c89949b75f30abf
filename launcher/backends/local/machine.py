"""Sharing this machine's CPUs and memory among tasks."""

from collections.abc import Sequence
from typing import Self

from ...base.frozen import frozen
from ...hardware import host
from ...spec.schema import Resources


@frozen
class Machine:
    """The whole machine, or a share of it. Shares are counted, and not enforced on the child."""

    cpus: float
    memory_mib: int

    @classmethod
    def here(cls) -> Self:
        return cls(host.cpu_count(), host.memory_mib())

    def share(self, resources: Resources, *, cpu_fallback: bool) -> "Machine":
        # Standing in for a GPU takes every core, unless the spec says otherwise.
        # Tasks that share a card also share CPUs, if the machine has fewer of them than the card has shares.
        part = self.cpus * resources.gpu.share
        cpus = resources.cpus or (part if cpu_fallback else min(1, part))
        return Machine(min(cpus, self.cpus), min(resources.memory.mib if resources.memory else 0, self.memory_mib))

    def fits(self, shares: Sequence["Machine"]) -> bool:
        return (
            round(sum(share.cpus for share in shares), 6) <= self.cpus
            and sum(share.memory_mib for share in shares) <= self.memory_mib
        )
