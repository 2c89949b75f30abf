"""A rule is a function from the `Facts` about a task to an `Effect`, or to None where it does not apply."""

from collections.abc import Callable, Mapping
from dataclasses import field

from ..base.frozen import frozen, frozen_kw_only
from ..hardware.device import Device
from ..hardware.target import Target
from ..software.packages import Software
from ..spec.schema import Resources
from .xla_flags import Flags

# The names of rewrites.
ACTIVATION_DTYPE = "lalamo.activation_dtype"
ATTENTION = "lalamo.attention"
LANE_ATTENTION = "lanes.attention"
LANE_KERNELS = "lanes.kernels"
MESH = "jax.mesh"
ALLOCATOR = "triton.allocator"
TORCH_FRACTION = "torch.memory_fraction"

# The compute capability that brought bfloat16 and TF32.
AMPERE = (8, 0)


@frozen_kw_only
class Facts:
    target: Target
    software: Software
    resources: Resources
    # The next three are what the user has set. The spec's values override those of the inherited environment.
    env: Mapping[str, str]
    xla_flags: Flags
    rewrites: Mapping[str, object]

    @property
    def is_lane(self) -> bool:
        return self.software.python is not None and self.software.python.program == "launcher"

    def card(self, lowest: tuple[int, int] = (0, 0), below: tuple[int, int] = (999, 0)) -> Device | None:
        """The first NVIDIA card with a compute capability in this range. Among mixed cards, one match is enough."""
        return next((card for card in self.target.cards if card.capability_in(lowest, below)), None)


@frozen
class Effect:
    """What a rule does to a task. If it neither sets anything nor refuses, `why` is shown as a warning."""

    why: str
    env: Mapping[str, str] = field(default_factory=dict)
    xla_flags: Flags = field(default_factory=dict)
    # A value of None removes the rewrite.
    rewrites: Mapping[str, str | float | bool | None] = field(default_factory=dict)
    # The job cannot run, for the reason in `why`.
    refuses: bool = False
    # Replaces the user's inherited variable or rewrite, because it cannot work. The spec's `env` still wins.
    overrides_user: bool = False
    # The change is safe only with the planned versions of these packages, so the job's process verifies them.
    relies_on: tuple[str, ...] = ()


type RuleFunction = Callable[[Facts], Effect | None]


@frozen_kw_only
class Rule:
    id: str
    # `when`, `does` and `source` (a URL) are shown by `launch rules` and in the manual.
    when: str
    does: str
    source: str
    apply: RuleFunction
    # The rule runs after the others, and its facts hold their rewrites as well as the user's.
    runs_last: bool = False


def rule(*, when: str, does: str, source: str, runs_last: bool = False) -> Callable[[RuleFunction], Rule]:
    """A decorator that turns a function into a rule. The id is the function's name, with dashes."""
    return lambda apply: Rule(
        id=apply.__name__.replace("_", "-"), when=when, does=does, source=source, apply=apply, runs_last=runs_last
    )


def label(card: Device) -> str:
    """How messages refer to a card: "the Tesla T4 (capability 7.5)"."""
    return f"the {card.name} (capability {card.arch})" if card.capability else f"the {card.name}"
