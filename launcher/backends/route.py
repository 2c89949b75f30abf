"""The keys of a site whose machine is reached by SSH: a box, or a cluster's login node."""

from ..base.frozen import frozen_kw_only
from ..software.containers import Engine


@frozen_kw_only
class Route:
    # Whatever `ssh` takes as its destination, such as a name from its config file.
    host: str | None = None
    # A config file for `ssh`, in place of the user's own.
    ssh_config: str | None = None
    # The state folder on that machine. By default, ~/.local/share/launch.
    folder: str | None = None
    # A Python on that machine. It comes first on PATH, and also runs launch and its lanes if it has their packages.
    python: str | None = None


@frozen_kw_only
class MachineSettings(Route):
    # Shell lines that run before the worker.
    setup: tuple[str, ...] = ()
    # What runs a step's `image`. By default, the first engine that is installed, and never Pyxis.
    containers: Engine | None = None
