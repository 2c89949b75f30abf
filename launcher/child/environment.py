"""The environment variables through which a plan reaches the job's process."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from .. import hooks
from ..base.typed import unstructure
from ..hardware.probes.masks import masks_for
from ..rules.plan import Plan

_HOOKS = str(Path(hooks.__file__).parent)


def planned_environment(plan: Plan, inherited: Mapping[str, str]) -> dict[str, str]:
    """The job's whole environment: `inherited`, the plan's variables, the hooks, and masks for unused cards."""
    masks = {} if plan.target.unrestricted else masks_for(plan.target.real_cards)
    env = {**inherited, **masks, **plan.env}
    has_checks = bool(plan.checks.platforms or env.get("XLA_FLAGS"))
    env["LAUNCH_REWRITES"] = json.dumps(plan.rewrites)
    env["LAUNCH_CHECKS"] = json.dumps(unstructure(plan.checks) if has_checks else {})
    if plan.rewrites or has_checks:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [_HOOKS, env.get("PYTHONPATH")]))
    return env
