"""A Slurm site's keys."""

from dataclasses import field

from ...base.frozen import frozen_kw_only
from ...base.units import Duration
from ...lane import setting
from ..route import MachineSettings


@frozen_kw_only
class Settings(MachineSettings):
    partition: tuple[str, ...] | str = ()
    account: str | None = None
    qos: str | None = None
    # Further options of sbatch, by their long names. `true` gives one that takes no value, and `false` leaves it out.
    sbatch: dict[str, str] = field(default_factory=dict)
    # The card by partition, host list, feature or GRES type, where the cluster's own names do not say.
    cards: dict[str, str] = field(default_factory=dict)
    max_time: Duration | None = None
    max_parallel: int = setting("tasks of one step at a time", 256, minimum=1)

    @property
    def partitions(self) -> tuple[str, ...]:
        return tuple(self.partition.split(",")) if isinstance(self.partition, str) else self.partition
