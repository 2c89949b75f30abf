"""The changes that a child needs, each with its rule and reason."""

from dataclasses import dataclass, field
from typing import Any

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
