"""The variables that carry a plan into a child."""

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
    """A whole environment. It hides the cards that the plan does not use."""
    masks = {} if plan.target.unrestricted else masks_for(plan.target.real_cards)
    env = {**inherited, **masks, **plan.env}
    has_checks = bool(plan.checks.platforms or env.get("XLA_FLAGS"))
    env["LAUNCH_REWRITES"] = json.dumps(plan.rewrites)
    env["LAUNCH_CHECKS"] = json.dumps(unstructure(plan.checks) if has_checks else {})
    if plan.rewrites or has_checks:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [_HOOKS, env.get("PYTHONPATH")]))
    return env
