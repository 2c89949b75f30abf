"""What the lanes' `lane.py` modules have in common."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from launcher.lane import Context, Lane, Metrics, Origin, halvings

from ..downloads import download_inputs
from ..inputs.child_process import ask_early
from ..inputs.completeness import require_complete
from ..inputs.library import would_hide_torch
from ..inputs.models import require_weights
from ..inputs.shapes import planned_shapes
from ..inputs.suitability import check_checkpoints, check_configs
from ..packages import PACKAGES
from ..tokens.checking import check_tokenizers
from .access import hub_secrets


def lazy(package: str | None, name: str) -> Callable[..., Any]:
    """The function `name`, as in "run.merge", of a lane's package. Its module is imported on the first call."""
    module, function = name.split(".")
    return lambda *arguments: getattr(import_module(f"{package}.{module}"), function)(*arguments)


def builtin_lane[Settings](
    settings: type[Settings],
    *,
    check: Callable[[Settings, Origin], None] | None = None,
    unquantized: bool = False,
    **fields: Any,
) -> Lane[Settings]:
    """A `Lane` whose `run` and `rehearse` come from the run.py in the same package as `settings`.

    The models in the settings are checked before `check` runs. With `unquantized`, a quantized `model` is refused.
    `fields` are the lane's other fields. They may also replace the defaults given here.
    """
    package = settings.__module__.removesuffix(".settings")

    def check_with_models(settings: Settings, origin: Origin) -> None:
        check_configs(settings, origin, unquantized)
        if check is not None:
            check(settings, origin)

    def require(settings: Settings) -> None:
        require_weights(settings)
        _start_slow_checks(settings)
        check_checkpoints(settings)
        check_tokenizers(settings)

    def run(settings: Settings, context: Context) -> Metrics:
        require_complete(settings)
        check_configs(settings, lambda _: None, unquantized)
        module = import_module(f"{package}.run")
        context.compile_ahead()
        metrics: Metrics = module.run(settings, context)
        return metrics

    work = {"download": download_inputs, "run": run, "rehearse": lazy(package, "run.rehearse"), "secrets": hub_secrets}
    return Lane(
        settings=settings, **{"check": check_with_models, "require": require, "packages": PACKAGES, **work, **fields}
    )


def _start_slow_checks(settings: object) -> None:
    """The child processes that read a folder's tokenizer and work out its shapes run while its config is read."""
    if isinstance(model := getattr(settings, "model", None), Path) and model.exists():
        ask_early(lambda: planned_shapes(model, lambda _: None, "model"))
        if would_hide_torch():
            ask_early(lambda: check_tokenizers(SimpleNamespace(model=model)))


def batch_size_ladder(batch_size: int, samples: int) -> dict[str, list[int]]:
    """The batch sizes to try, largest first, when the given one does not fit in memory."""
    return {"batch_size": halvings(min(batch_size, samples))}
