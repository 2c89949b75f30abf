"""What the launcher knows of this machine, and what it would change for a command."""

import os
import sys
from collections.abc import Mapping, Sequence

from ..base.errors import LaunchError
from ..base.frozen import frozen_kw_only
from ..base.typed import Plain
from ..base.units import SHARED_MEMORY_TIERS
from ..child.environment import planned_environment
from ..hardware.device import Device, Family
from ..hardware.probes import probe
from ..hardware.target import GpuRequest, Target
from ..rules.builtin.triton import FEATURES, tma_obstacle, triton_version
from ..rules.engine import gather_facts
from ..rules.here import plan_command, raise_refusals, software_for, target_for
from ..rules.plan import Plan
from ..spec.schema import Options
from ..spec.steps import OPTION_KEYS, check_keys, parse_options


@frozen_kw_only
class TargetFacts:
    """A fact about cards is true only if it holds for all of them, and false where there are none."""

    target: Target
    families: tuple[Family, ...]
    tf32: bool
    # FLA_USE_TMA=1 asks for it, and the cards and Triton have it.
    tma: bool
    # Those of "ada", "default", "ampere" and "hopper" that the cards' shared memory reaches.
    shared_memory_tiers: tuple[str, ...]
    # "gather", "tensor_descriptors", "autotune_cache", and the gates "3.4.0", "3.5.1" and "3.7.1".
    triton: dict[str, bool]
    nvcc: str | None
    arm_host: bool
    python: str | None
    packages: dict[str, str]


def devices() -> tuple[Device, ...]:
    """The visible cards."""
    return probe(os.environ)


def facts(gpu: str | None = None, *, python: str = sys.executable) -> TargetFacts:
    """The facts about the visible cards, or about the named one, and about the packages that `python` has."""
    options, target = Options(python=python), target_for(gpu_request(gpu), os.environ)
    software, cards = software_for((), options, target, os.environ), target.cards
    least_shared = min((card.shared_memory or 0 for card in cards), default=0)
    return TargetFacts(
        target=target,
        families=tuple(family for family in Family if cards and all(family in card.families for card in cards)),
        tf32=bool(cards) and all(card.has_tf32 for card in cards),
        tma=tma_obstacle(gather_facts(options, target, software, {**os.environ, "XLA_FLAGS": ""})) is None,
        shared_memory_tiers=tuple(tier for tier, size in SHARED_MEMORY_TIERS.items() if least_shared >= size),
        triton={feature: triton_version(software) >= since for feature, since in FEATURES.items()},
        nvcc=software.cuda.nvcc,
        arm_host=software.arm_host,
        python=software.python.path if software.python else None,
        packages=software.packages,
    )


def plan(command: Sequence[str] = (sys.executable,), *, gpu: str | None = None, **options: Plain) -> Plan:
    """What `launch exec` would do. `options` are a spec's `env`, `rewrites`, `rules`, `resources` and `python`."""
    check_keys(options, OPTION_KEYS, ())
    return plan_command(command, parse_options(options, ()), gpu_request(gpu), os.environ)


def environment(plan: Plan, inherited: Mapping[str, str] | None = None) -> dict[str, str]:
    """The whole environment to start the planned command in. Raises `Refusal` if the plan has refusals."""
    raise_refusals(plan, "the command")
    return planned_environment(plan, os.environ if inherited is None else inherited)


def gpu_request(gpu: str | None) -> GpuRequest | None:
    try:
        return None if gpu is None else GpuRequest.parse(gpu)
    except ValueError as error:
        raise LaunchError(f"gpu: {error}") from None
