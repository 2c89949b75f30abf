"""What the lanes' `lane.py` modules have in common."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from launcher.lane import Context, Lane, Metrics, halvings

from ..inputs.completeness import require_complete
from ..inputs.models import require_weights
from ..packages import PACKAGES


def lazy(package: str | None, name: str) -> Callable[..., Any]:
    """The function `name`, as in "run.merge", of a lane's package. Its module is imported on the first call."""
    module, function = name.split(".")
    return lambda *arguments: getattr(import_module(f"{package}.{module}"), function)(*arguments)


def builtin_lane[Settings](settings: type[Settings], **fields: Any) -> Lane[Settings]:
    """A `Lane` whose `run` and `rehearse` come from the run.py in the same package as `settings`.

    `fields` are the lane's other fields. They may also replace the defaults given here.
    """
    package = settings.__module__.removesuffix(".settings")

    def run(settings: Settings, context: Context) -> Metrics:
        require_complete(settings)
        metrics: Metrics = lazy(package, "run.run")(settings, context)
        return metrics

    work = {"run": run, "rehearse": lazy(package, "run.rehearse")}
    return Lane(settings=settings, **{"require": require_weights, "packages": PACKAGES, **work, **fields})


def batch_size_ladder(batch_size: int, samples: int) -> dict[str, list[int]]:
    """The batch sizes to try, largest first, when the given one does not fit in memory."""
    return {"batch_size": halvings(min(batch_size, samples))}
