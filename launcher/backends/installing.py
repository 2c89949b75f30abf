"""The packages that the launcher and its lanes need on another machine. Our own code is sent as files."""

from collections.abc import Collection
from importlib.metadata import distribution, version

from packaging.requirements import Requirement

from ..plugins import LANES, installed, lane_versions


def pinned_requirements(lanes: Collection[str], cuda: int | None = None) -> list[str]:
    """At the versions installed here, so that plans and cache keys hold there. `cuda` chooses JAX's wheels."""
    sources = {"launch": "", **{dist.name: "lanes" for lane in lanes if (dist := installed(LANES)[lane].dist)}}
    names = {name for lane in lanes for name in lane_versions(lane)}
    for source, extra in sources.items():
        for needed in map(Requirement, distribution(source).requires or ()):
            if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                names.add(needed.name)
    extras = {"jax": f"[cuda{cuda}]"} if cuda else {}
    return [f"{name}{extras.get(name, '')}=={version(name)}" for name in sorted(names - sources.keys())]
