"""What a rule sees, and what it can do."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..hardware.target import Target
from .xla_flags import Flags

ACTIVATION_DTYPE = "lalamo.activation_dtype"
ATTENTION = "lalamo.attention"
MESH = "jax.mesh"


@dataclass(frozen=True, kw_only=True)
class Facts:
    target: Target
    parallel: str
    # What the user has set: the inherited environment under the spec's, and the spec's rewrites.
    env: Mapping[str, str]
    xla_flags: Flags
    rewrites: Mapping[str, str]


@dataclass(frozen=True)
class Effect:
    why: str
    env: Mapping[str, str] = field(default_factory=dict)
    xla_flags: Flags = field(default_factory=dict)
    rewrites: Mapping[str, str] = field(default_factory=dict)
    # The job cannot run, for the reason in `why`.
    refuses: bool = False


type Rule = Callable[[Facts], Effect | None]
