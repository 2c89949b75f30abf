"""The changes that a child needs, each with its rule and reason."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..hardware.memory import room_bytes
from ..hardware.target import Target


@dataclass(frozen=True)
class Reason:
    id: str
    why: str
    # As a person would read them: "NAME=value", "--flag=value" or "library.setting = value".
    changes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Checks:
    """What the child verifies as JAX starts."""

    # JAX_PLATFORMS, where a rule chose it.
    platforms: str | None = None
    # The rules' own flags, which are put back if the program overwrites XLA_FLAGS.
    xla_flags: str = ""
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Plan:
    target: Target
    # To go on top of the inherited environment.
    env: dict[str, str] = field(default_factory=dict)
    rewrites: dict[str, Any] = field(default_factory=dict)
    rules: tuple[Reason, ...] = ()
    warnings: tuple[Reason, ...] = ()
    refusals: tuple[Reason, ...] = ()
    # The interpreter whose packages the rules saw.
    python: str | None = None
    checks: Checks = field(default_factory=Checks)

    def room_bytes(self, inherited: Mapping[str, str]) -> int | None:
        """What the smallest card can give to a JAX program."""
        count, environment = self.target.device_count, {**inherited, **self.env}
        rooms = [room_bytes(card, count, environment) for card in self.target.cards]
        return min((room for room in rooms if room is not None), default=None)
