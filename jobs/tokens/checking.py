"""Refuses, when a run is planned, a model whose token ids or prompts would not be those of transformers.

Reading a tokenizer takes seconds, so a model that passes is remembered until its files or this package change.
"""

import sys
from functools import cache
from pathlib import Path

from launcher.lane import LaneError

from ..inputs.hub_assets import remembered
from ..inputs.models import is_lalamo_folder, model_folder, read_config
from .files import download_tokenizer, has_tokenizer, tokenizer_files
from .remembering import reader_version, saved_tokens


class _NotDownloaded(Exception):
    """The hub cannot be reached from here. It may be from where the task runs."""


def check_tokenizers(settings: object) -> None:
    for key in ("model", "original"):
        source = getattr(settings, key, None)
        try:
            if isinstance(source, str):
                _check_hub_model(source)
            elif isinstance(source, Path) and source.exists():
                _check_folder(model_folder(source))
        except LaneError as error:
            raise LaneError(str(error), key=key) from None


def _check_folder(folder: Path) -> None:
    stamps = [
        (str(path.absolute()), (stat := path.stat()).st_size, stat.st_ctime_ns) for path in tokenizer_files(folder)
    ]
    remembered([reader_version(), stamps], lambda: _read(folder))


@cache
def _check_hub_model(pinned: str) -> None:
    try:
        remembered([reader_version(), pinned], lambda: _read_from_hub(pinned))
    except _NotDownloaded:
        print(f"note: the hub does not give the tokenizer of {pinned} now, so the task checks it.", file=sys.stderr)


def _read_from_hub(pinned: str) -> bool:
    import huggingface_hub as hub  # The base install lacks it: see the note in inputs/models.py.

    repo, _, commit = pinned.partition("@")
    try:
        # Offline, the download gives whichever files are here already. Only the hub can say that there is none.
        if not has_tokenizer(folder := download_tokenizer(pinned)):
            hub.hf_hub_download(repo, "tokenizer.json", revision=commit or None)
    except hub.errors.RemoteEntryNotFoundError:
        # Llamba has no tokenizer of its own, and lalamo fetches Llama's.
        if read_config(folder).get("model_type") == "llamba":
            return True
    except Exception:  # The type of a network error depends on the hub client's version.
        raise _NotDownloaded from None
    return _read(folder)


def _read(folder: Path) -> bool:
    if not is_lalamo_folder(folder):
        saved_tokens(folder)
    return True
