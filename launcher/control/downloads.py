"""Downloading what lanes need before they are queued, since a cluster's nodes often have no network."""

from collections.abc import Sequence

from ..backends import Backend
from ..base.errors import LaunchError
from ..child.settings import restore_settings
from ..lane import LaneError
from ..plugins import load_lane
from .planning import PlannedTask


def download_inputs(tasks: Sequence[PlannedTask], backend: Backend) -> None:
    """Only for jobs that run elsewhere and see this machine's files. Any other job downloads for itself."""
    if not (backend.is_remote and backend.shares_files):
        return
    to_run = (planned.task for planned in tasks if planned.task.lane and planned.hit is None)
    for task in {repr((task.lane, task.settings)): task for task in to_run}.values():
        if (lane := load_lane(str(task.lane))).download:
            try:
                lane.download(restore_settings(lane.settings, task.settings, ("steps", task.step, "with")))
            except LaneError as error:
                raise LaunchError(f"step {task.step}: {error}") from None
