"""Finding lanes and backends by their entry points."""

from functools import cache
from typing import TYPE_CHECKING, Any

from .base.errors import LaunchError, Refusal, suggest
from .base.install import install_line
from .lane import Lane

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

LANES = "launcher.lanes"
BACKENDS = "launcher.backends"


@cache
def installed(group: str) -> "dict[str, EntryPoint]":
    """The entry points of a group, by name."""
    # Imported here because a local run of commands never gets here, and starts a tenth sooner without it.
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group=group)}


def load(group: str, name: str) -> Any:
    """Imports and returns the object that an entry point names."""
    if name not in installed(group):
        noun = group.removeprefix("launcher.").removesuffix("s")
        raise LaunchError(f"there is no {noun} {name!r}. {suggest(name, installed(group))}")
    point = installed(group)[name]
    try:
        return point.load()
    except (ImportError, AttributeError) as error:
        raise LaunchError(f"{name} is installed as {point.value}, which does not load: {error}") from None


@cache
def load_lane(name: str) -> Lane[Any]:
    lane = load(LANES, name)
    if not isinstance(lane, Lane):
        raise LaunchError(f"the entry point {installed(LANES)[name].value} must name a launcher.lane.Lane.")
    return lane


@cache
def lane_versions(name: str) -> dict[str, str]:
    """The installed version of each package that the lane declares. Refuses if one is missing."""
    from importlib.metadata import PackageNotFoundError, distribution, version  # Late, as in `installed`.

    try:
        return {package: version(package) for package in load_lane(name).packages}
    except PackageNotFoundError as error:
        # A package that only one lane needs is in an extra of its own name.
        extras = distribution("launch").metadata.get_all("Provides-Extra", [])
        extra = error.name if error.name in extras else "lanes"
        raise Refusal(
            f"the lane {name} needs the package {error.name}, which is not installed. "
            f"For the lanes that come with launch, run `{install_line(extra)}`."
        ) from None
