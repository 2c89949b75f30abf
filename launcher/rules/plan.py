"""A plan: the changes to a job's environment and libraries, each with the rule that made it and why."""

from collections.abc import Mapping
from dataclasses import field
from typing import Any

from ..base.frozen import frozen, frozen_kw_only
from ..hardware.memory import room_bytes
from ..hardware.target import Target


@frozen
class Reason:
    """What one rule did, and why. `id` is the rule's."""

    id: str
    why: str
    # For display: "NAME=value", "--flag=value" or "library.setting = value".
    changes: tuple[str, ...] = ()


@frozen_kw_only
class Checks:
    """What the job's process verifies when JAX starts."""

    # The value of JAX_PLATFORMS, if a rule set it for a GPU.
    platforms: str | None = None
    # The rules' own flags, which are put back if the program overwrites XLA_FLAGS.
    xla_flags: str = ""
    # The package versions that the rules relied on.
    versions: dict[str, str] = field(default_factory=dict)


@frozen_kw_only
class Plan:
    target: Target
    # Variables to set on top of the inherited environment.
    env: dict[str, str] = field(default_factory=dict)
    rewrites: dict[str, Any] = field(default_factory=dict)
    # The rules that changed something.
    rules: tuple[Reason, ...] = ()
    warnings: tuple[Reason, ...] = ()
    refusals: tuple[Reason, ...] = ()
    # The interpreter whose packages the rules saw.
    python: str | None = None
    # Their versions, for a step with `requirements` or an `image`.
    packages: dict[str, str] = field(default_factory=dict)
    checks: Checks = field(default_factory=Checks)

    def room_bytes(self, inherited: Mapping[str, str]) -> int | None:
        """The memory that JAX can allocate on the smallest of the cards, or None if that is not known."""
        count, environment = self.target.device_count, {**inherited, **self.env}
        rooms = [room_bytes(card, count, environment) for card in self.target.cards]
        return min((room for room in rooms if room is not None), default=None)
