"""The job that `launch doctor --on` submits: `python -m launcher.doctor.on_node ENDPOINT [HELD_LOCK]`.

It only observes, and reports what it saw as its metrics.
"""

import os
import platform
import shutil
import sys
from http.client import HTTPException
from importlib.metadata import distributions
from pathlib import Path
from urllib.request import HTTPHandler, HTTPSHandler, OpenerDirector, ProxyHandler, Request, UnknownHandler

from ..base.errors import LaunchError
from ..base.files import try_lock, write_json
from ..base.frozen import frozen_kw_only

_NETWORK_SECONDS = 10
# The submitter's versions of these decide a lane's plan and its cache key.
_COMPARED_PACKAGES = ("jax", "jaxlib", "lalamo")


@frozen_kw_only
class Observations:
    host: str
    free_mib: int
    # Whether the lock that the submitter holds kept this job out. None if it was not tried, or with `lock_error`.
    lock_holds: bool | None
    lock_error: str | None
    python: str
    versions: dict[str, str]
    # What a command gets when it says `python`.
    python_on_path: str | None
    # The status of the hub's reply, or else why there was none.
    hub_status: int | None
    hub_error: str | None


def versions() -> dict[str, str]:
    found = {each.name: each.version for each in reversed([*distributions()]) if each.name in _COMPARED_PACKAGES}
    return {"Python": platform.python_version(), **dict(sorted(found.items()))}


def observe(output: Path, endpoint: str, held_lock: str | None = None) -> Observations:
    lock_holds, lock_error = _try_held_lock(Path(held_lock)) if held_lock else (None, None)
    hub_status, hub_error = _ask_hub(endpoint)
    return Observations(
        host=platform.node(),
        free_mib=shutil.disk_usage(output).free // 2**20,
        lock_holds=lock_holds,
        lock_error=lock_error,
        python=sys.executable,
        versions=versions(),
        python_on_path=shutil.which("python"),
        hub_status=hub_status,
        hub_error=hub_error,
    )


def _try_held_lock(path: Path) -> tuple[bool | None, str | None]:
    try:
        lock = try_lock(path)
    except (LaunchError, OSError) as error:
        return None, str(error)
    if lock is not None:
        lock.close()
    return lock is None, None


def _ask_hub(endpoint: str) -> tuple[int | None, str | None]:
    """One request, through the environment's proxy if it names one. A redirect is not followed."""
    opener = OpenerDirector()
    for handler in (ProxyHandler(), HTTPHandler(), HTTPSHandler(), UnknownHandler()):
        opener.add_handler(handler)
    try:
        with opener.open(Request(endpoint, method="HEAD"), timeout=_NETWORK_SECONDS) as reply:
            return reply.status, None
    except (OSError, ValueError, HTTPException) as error:
        return None, str(getattr(error, "reason", error))


if __name__ == "__main__":
    folder = Path(os.environ["LAUNCH_OUTPUT"])
    write_json(folder / "metrics.json", observe(folder, *sys.argv[1:]))
