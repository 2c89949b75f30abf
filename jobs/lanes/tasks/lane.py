"""The `eval.tasks` lane as the launcher sees it: what is checked before a run, and how results are shown."""

from dataclasses import replace

from launcher.lane import Display, LaneError, halvings

from ...inputs.models import pin_model
from ...packages import PACKAGES
from ..shared import builtin_lane
from .names import require_known_tasks
from .settings import Settings


def prepare(settings: Settings) -> Settings:
    if not settings.tasks:
        raise LaneError("the list is empty. Name a task in it, such as arc_easy.", key="tasks")
    if settings.task_folder is not None and settings.task_folder.is_file():
        raise LaneError(f"{settings.task_folder} is a file. Give the folder that holds it.", key="task_folder")
    return replace(settings, model=pin_model(settings.model, "model"))


LANE = builtin_lane(
    Settings,
    summary="Measure a model's accuracy on the tasks of lm-evaluation-harness",
    prepare=prepare,
    check=lambda settings, _: require_known_tasks(settings),
    ladder=lambda settings: {"batch_size": halvings(settings.batch_size)},
    packages=(*PACKAGES, "lm-eval"),
    display=Display(artifact=None),
)
