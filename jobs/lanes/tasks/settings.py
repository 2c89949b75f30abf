"""The settings of `eval.tasks`."""

from dataclasses import dataclass
from pathlib import Path

from launcher.lane import setting

from ...inputs.models import MODEL_HELP, ModelSource


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelSource = setting(MODEL_HELP)
    tasks: tuple[str, ...] = setting("names of lm-evaluation-harness's tasks, groups or tags, as in [arc_easy]")
    task_folder: Path | None = setting("a folder with your own tasks' YAML files, and their data", None)
    limit: int | None = setting("examples of each task, at most", None, minimum=1)
    fewshot: int | None = setting("solved examples before each question; by default as the task says", None, minimum=0)
    tokens: int = setting("the longest context; a longer one loses its start, with a warning", 2048, minimum=2)
    batch_size: int = setting("requests in a batch; it changes memory and speed only", 8, minimum=1)
