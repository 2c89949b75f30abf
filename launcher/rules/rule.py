"""What a rule sees, and what it can do."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..hardware.device import Device
from ..hardware.target import Target
from ..software.packages import Software
from ..spec.schema import Resources
from .xla_flags import Flags

ACTIVATION_DTYPE = "lalamo.activation_dtype"
ATTENTION = "lalamo.attention"
LANE_ATTENTION = "lanes.attention"
LANE_KERNELS = "lanes.kernels"
MESH = "jax.mesh"
ALLOCATOR = "triton.allocator"
AMPERE = (8, 0)


@dataclass(frozen=True, kw_only=True)
class Facts:
    target: Target
    software: Software
    resources: Resources
    # What the user has set: the inherited environment under the spec's, and the spec's rewrites.
    env: Mapping[str, str]
    xla_flags: Flags
    rewrites: Mapping[str, object]

    @property
    def is_lane(self) -> bool:
        return self.software.python is not None and self.software.python.program == "launcher"

    def card(self, lowest: tuple[int, int] = (0, 0), below: tuple[int, int] = (999, 0)) -> Device | None:
        """Any NVIDIA card with a capability in this range, so that the weakest of mixed cards decides."""
        return next((card for card in self.target.cards if card.capability_in(lowest, below)), None)


@dataclass(frozen=True)
class Effect:
    """An effect that changes nothing is a warning."""

    why: str
    env: Mapping[str, str] = field(default_factory=dict)
    xla_flags: Flags = field(default_factory=dict)
    # None takes a rewrite away.
    rewrites: Mapping[str, str | int | bool | None] = field(default_factory=dict)
    # The job cannot run, for the reason in `why`.
    refuses: bool = False
    # It corrects an inherited variable or a rewrite that cannot work as given. The spec's `env` still wins.
    corrects: bool = False
    # Packages whose versions the change is only safe with. The child checks that they are the ones it has.
    relies_on: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Rule:
    id: str
    when: str
    does: str
    source: str
    apply: Callable[[Facts], Effect | None]
    # It runs after the others, and sees their rewrites with the user's.
    runs_last: bool = False


def rule(
    *, when: str, does: str, source: str, runs_last: bool = False
) -> Callable[[Callable[[Facts], Effect | None]], Rule]:
    """Makes a rule of a function, with the function's name as its id."""
    return lambda apply: Rule(
        id=apply.__name__.replace("_", "-"), when=when, does=does, source=source, apply=apply, runs_last=runs_last
    )


def named(card: Device) -> str:
    return f"the {card.name} (capability {card.arch})" if card.capability else f"the {card.name}"
