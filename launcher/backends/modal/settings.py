"""A Modal site's keys."""

from dataclasses import field

from ...base.frozen import frozen_kw_only
from ...base.units import Duration
from ...lane import setting


@frozen_kw_only
class Settings:
    # Modal's own name for a workspace's environment.
    environment: str | None = None
    volume: str = "launch"
    # Where containers see the volume.
    mount: str = "/launch"
    # A registry's image to build on, in place of Debian.
    image: str | None = None
    apt: tuple[str, ...] = ()
    pip: tuple[str, ...] = ()
    # By variable, the Modal secret that holds it. Any other secret is sent from the submitter's environment.
    secrets: dict[str, str] = field(default_factory=dict)
    max_time: Duration | None = None
    max_parallel: int = setting("tasks at a time", 32, minimum=1)
