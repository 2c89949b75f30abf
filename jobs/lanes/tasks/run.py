"""Runs lm-evaluation-harness on a model, and reports the harness's own figures."""

import json
from collections.abc import Mapping
from contextlib import chdir
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

from launcher.lane import Context, LaneError, Metrics, Rehearsal

from ...model.generation import GREEDY, Rollouts
from ...model.layers import linear_layers
from ...model.loading import load_model, model_grids, rehearsed_as_stored, size_mib
from ...model.placement import on_devices
from ...model.scoring import compare
from ...model.sequences import placeholder_sequences
from ...quant.packing import integer_formats
from ...quant.sizes import size_metrics
from ...runtime.compiled import rehearsing
from ...runtime.mesh import batch_rows
from .adapter import HarnessModel
from .names import refuse_unknown
from .settings import Settings


def run(settings: Settings, context: Context) -> Metrics:
    folder = settings.task_folder and settings.task_folder.absolute()
    manager = TaskManager(include_path=folder)
    refuse_unknown(settings, manager.all_tasks)
    model = load_model(settings.model)
    adapter = HarnessModel(model, on_devices(model, context), settings, context)
    # A task names its data files from its own folder.
    with chdir(folder or "."):
        try:
            results = simple_evaluate(
                adapter,
                tasks=list(settings.tasks),
                task_manager=manager,
                num_fewshot=settings.fewshot,
                limit=settings.limit,
                log_samples=False,
                torch_random_seed=None,
            )
        except (FileNotFoundError, ConnectionError) as error:
            fix = "Data files are found from `task_folder`, and the harness's own tasks need the hub."
            raise LaneError(f"a task's data cannot be read: {error}. {fix}", key="tasks") from None
    (context.output / "results.json").write_text(json.dumps(results, indent=2, default=str))
    if adapter.shortened:
        context.warn(f"{adapter.shortened} requests lost the start of their context. Raise `tokens`.")
    matrices = linear_layers(model.decoder)
    formats = integer_formats(matrices, model_grids(settings.model))
    return _figures(results["results"]) | size_metrics(size_mib(settings.model), matrices, formats)


def _figures(by_task: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    """The harness names a figure `METRIC,FILTER`. Here it is `TASK.METRIC`, with the filter if there is one."""
    return {
        f"{task}.{name.removesuffix(',none').replace(',', '.')}": float(value)
        for task, figures in by_task.items()
        for name, value in figures.items()
        if "," in name and isinstance(value, int | float)
    }


def rehearse(settings: Settings, rehearsal: Rehearsal) -> None:
    """The requests are not known until the tasks' data is read, so this takes the longest that there can be."""
    model = rehearsed_as_stored(settings.model, rehearsal)
    with rehearsing(rehearsal):
        network = on_devices(model, rehearsal.context)
        rows = batch_rows(network.sharding, settings.batch_size)
        compare(None, network, [placeholder_sequences(rows, settings.tokens)], rows, settings.tokens)
        Rollouts(network, rows, settings.tokens, GREEDY, (), with_targets=False).rehearse()
    rehearsal.needs(host_bytes=model.streaming_bytes)
