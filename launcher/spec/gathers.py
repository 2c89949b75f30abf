"""`${outputs:STEP}` and `${best:STEP,METRIC,min}`: references to all of a step's points, or to the best of them.

Each is resolved to an `${output:...}` whose name is the reference's own text, as in `${output:best:train,loss,min}`.
Whatever handles a step's output then handles these too.
"""

import re
from collections.abc import Collection

from ..base.errors import BadValue, Key, suggest
from ..base.frozen import frozen_kw_only

OUTPUTS, BEST = "outputs", "best"

_MEAN = "mean:"
_FORMS = {
    OUTPUTS: "Write ${outputs:STEP}, or to gather over some swept keys only, ${outputs:STEP,vars.seed}.",
    BEST: "Write ${best:STEP,METRIC,min} or ${best:STEP,METRIC,max}.",
}


@frozen_kw_only
class Gather:
    step: str
    # The swept keys to gather over, with one reader for each value of the others. With none, it is over all.
    over: tuple[str, ...] = ()
    # For `best`: the metric, whether more of it is better, and the step that reports it.
    metric: str | None = None
    maximizes: bool = False
    scoring_step: str | None = None
    # For `best`: the swept keys over which the metric is averaged first.
    mean_over: tuple[str, ...] = ()
    # The ids of the tasks to gather, and of the task whose metrics count for each. The graph fills these in.
    tasks: tuple[str, ...] = ()
    scored_by: tuple[str, ...] = ()

    @property
    def steps(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([self.step, self.scoring_step or self.step]))


def is_gather(name: str) -> bool:
    return name.startswith((f"{OUTPUTS}:", f"{BEST}:"))


def as_written(name: str) -> str:
    return f"${{{name}}}"


def parse_gather(name: str, step_names: Collection[str], key: Key) -> Gather:
    """`name` is as in `best:train,loss,min`, and `key` is where it stands."""
    kind, _, arguments = name.partition(":")
    step, *rest = arguments.split(",")
    if not step or "" in rest or (kind == BEST and (len(rest) < 2 or rest[1] not in ("min", "max"))):
        raise BadValue(key, f"cannot read {as_written(name)}. {_FORMS[kind]}")
    if step not in step_names:
        raise BadValue(key, f"there is no step {step!r}. {suggest(step, step_names)}")
    if kind == OUTPUTS:
        return Gather(step=step, over=tuple(rest))
    metric, direction, *keys = rest
    scored = re.fullmatch(r"([^:]+):(.+)", metric)
    scoring_step, metric = scored.groups() if scored and scored[1] in step_names else (step, metric)
    return Gather(
        step=step,
        over=tuple(each for each in keys if not each.startswith(_MEAN)),
        metric=metric,
        maximizes=direction == "max",
        scoring_step=scoring_step,
        mean_over=tuple(each.removeprefix(_MEAN) for each in keys if each.startswith(_MEAN)),
    )
