"""The packages that the launcher and its lanes need on another machine. Our own code is sent as files.

As the program `installing [EXTRA]...`, it exits with 0 if this Python has what the launcher needs.
"""

import sys
from collections.abc import Collection
from importlib.metadata import PackageNotFoundError, distribution, version

from packaging.requirements import Requirement

from ..plugins import LANES, installed, lane_versions


def pinned_requirements(lanes: Collection[str], cuda: int | None = None) -> list[str]:
    """At the versions installed here, so that plans and cache keys hold there. `cuda` chooses JAX's wheels."""
    sources = {"launch": "", **{dist.name: "lanes" for lane in lanes if (dist := installed(LANES)[lane].dist)}}
    names = {name for lane in lanes for name in lane_versions(lane)}
    for source, extra in sources.items():
        names.update(needed.name for needed in declared_requirements(extra, source))
    extras = {"jax": f"[cuda{cuda}]"} if cuda else {}
    return [f"{name}{extras.get(name, '')}=={version(name)}" for name in sorted(names - sources.keys())]


def declared_requirements(extra: str = "", package: str = "launch") -> list[Requirement]:
    """What the package needs with this extra, at the versions that it allows."""
    declared = map(Requirement, distribution(package).requires or ())
    return [needed for needed in declared if needed.marker is None or needed.marker.evaluate({"extra": extra})]


def unpinned_requirements(extra: str) -> list[str]:
    """Those of an extra of launch, which need not be installed here."""
    return [f"{needed.name}{needed.specifier}" for needed in declared_requirements(extra)]


def is_installed(requirement: str) -> bool:
    """Whether this Python has the package, at any version that launch and its lanes allow."""
    name = Requirement(requirement).name
    allowed = (
        needed.specifier
        for extra in ("lanes", "slurm")
        for needed in declared_requirements(extra)
        if needed.name == name
    )
    try:
        found = version(name)
    except PackageNotFoundError:
        return False
    return all(versions.contains(found, prereleases=True) for versions in allowed)


if __name__ == "__main__":
    sys.exit(not all(is_installed(each) for extra in ("", *sys.argv[1:]) for each in unpinned_requirements(extra)))
