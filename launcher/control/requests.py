"""What a caller asks for, before any file has been read."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ..base.errors import BadValue, Key, LaunchError
from ..base.frozen import frozen_kw_only
from ..hardware.target import AUTO_CARD, GpuRequest, UnknownCard
from ..spec.schema import Parallel

# Takes one line for the user: a note, a warning, or what is being done.
type Notify = Callable[[str], None]


@frozen_kw_only
class JobRequest:
    """A spec, with the arguments that `run`, `plan` and `check` share."""

    # A job has either a spec or a command.
    spec: Path | None = None
    command: Sequence[str] = ()
    overrides: Sequence[str] = ()
    # Whether `key=a,b` sweeps, in the overrides and in the command.
    multirun: bool = False
    # The steps or tasks to run although they are cached, and the only ones to run, with what they need.
    force: Sequence[str] = ()
    only: Sequence[str] = ()
    # The cards to choose from. With none, each step asks for what the spec says.
    gpus: Sequence[GpuRequest] = ()
    parallel: Parallel | None = None
    # A backend, or a site of the site file.
    on: str = "local"

    @property
    def is_auto(self) -> bool:
        return any(gpu.card == AUTO_CARD for gpu in self.gpus)


@frozen_kw_only
class CommandRequest:
    """The options for one command on this machine, which `exec`, `rules` and `doctor` share."""

    gpu: GpuRequest | None = None
    python: str | None = None
    spec: Path | None = None
    overrides: Sequence[str] = ()
    disable: Sequence[str] = ()


def blame_card(error: UnknownCard, flag: GpuRequest | None, scope: Key) -> LaunchError:
    """Reports an unknown card against --gpu if that was given, and otherwise against the spec's key."""
    return LaunchError(f"--gpu: {error}") if flag else BadValue((*scope, "resources", "gpu"), str(error))
