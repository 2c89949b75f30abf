"""The `model.publish` lane as the launcher sees it: what is checked before a run, and how results are shown."""

from launcher.lane import Display, Lane, LaneError, Origin

from ...export import manifest
from ...inputs.models import HUB_ID
from ..export.settings import Settings as ExportSettings
from ..shared import lazy
from .settings import Settings

_EXPORT_FIRST = (
    "this is not the output of an `export` step, which leaves out what tells of your data. Add one, and name it here."
)


def check(settings: Settings, origin: Origin) -> None:
    if not HUB_ID.fullmatch(settings.repo) or "@" in settings.repo:
        raise LaneError(f"{settings.repo!r} is not a hub id. Write it as owner/name.", key="repo")
    if settings.model.exists():
        require_export(settings)
    elif not isinstance(origin(settings.model), ExportSettings | None):
        raise LaneError(_EXPORT_FIRST, key="model")


def require_export(settings: Settings) -> manifest.Manifest:
    if not (settings.model / manifest.FILE).is_file():
        raise LaneError(_EXPORT_FIRST, key="model")
    try:
        return manifest.read_manifest(settings.model)
    except LaneError as error:
        raise LaneError(str(error), key="model") from None


LANE = Lane(
    settings=Settings,
    summary="Upload an export to the Hugging Face hub, privately unless told otherwise",
    run=lazy(__package__, "run.run"),
    check=check,
    require=lazy(__package__, "run.require_access"),
    secrets=lambda settings: {"HF_TOKEN": f"{settings.repo} is uploaded to"},
    # It compiles nothing, and holds no file in memory.
    rehearse=lambda settings, rehearsal: None,
    packages=("huggingface-hub",),
    display=Display(artifact=None),
)
