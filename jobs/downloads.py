"""Downloading models and data from the hub. What has been downloaded whole is then used with no network."""

from contextlib import suppress
from pathlib import Path

from launcher.lane import LaneError

from .inputs.checkpoints import weight_files
from .inputs.data import WeightedSource, weighted_sources
from .inputs.hub_assets import remembered
from .inputs.hub_data import is_hub_data
from .inputs.models import LICENSE_FILES
from .inputs.reader import SourceReader
from .inputs.records import PlainText
from .tokens.files import download_tokenizer, has_tokenizer

# No tokenizer is at hand when data is downloaded, so a row is taken to need more text than any does.
_MOST_CHARACTERS_PER_TOKEN = 16
# Rows may be too long, or bad, and so be passed over.
_SPARE_ROWS = 1000


class _Incomplete(Exception):
    pass


def download_inputs(settings: object) -> None:
    """The hub models in a lane's settings, and as many files of each hub data set as the lane can come to read."""
    for key in ("model", "original"):
        if isinstance(source := getattr(settings, key, None), str):
            download_model(source)
    samples, tokens = getattr(settings, "samples", 0), getattr(settings, "tokens", 0)
    for entry in weighted_sources(getattr(settings, "data", ())):
        if is_hub_data(entry.source):
            _read_rows(entry, 2 * samples + min(_SPARE_ROWS, 4 * samples), tokens)


def _read_rows(entry: WeightedSource, rows: float, tokens: int) -> None:
    for document in SourceReader(entry, lambda _: None, tokens).documents():
        if isinstance(content := document.content, PlainText):
            for piece in content.pieces:
                if (rows := rows - len(piece) / (_MOST_CHARACTERS_PER_TOKEN * tokens)) <= 0:
                    return
        elif isinstance(content, str):
            rows -= max(len(content) > _MOST_CHARACTERS_PER_TOKEN, len(content) / (_MOST_CHARACTERS_PER_TOKEN * tokens))
        else:
            rows -= 1
        if rows <= 0:
            return


def download_model(pinned: str) -> Path:
    """The folder with the weights, tokenizer, card and licence of `owner/name@commit`."""
    from huggingface_hub.constants import HF_HUB_CACHE  # The base install lacks it: see the note in inputs/models.py.

    def download() -> Path:
        _snapshot(pinned, ["*.json", "*.safetensors", "*.txt", "README.md", *LICENSE_FILES])
        return download_tokenizer(pinned)

    def download_and_list() -> list[str]:
        # With no network, a download gives whichever files are here already.
        weights = weight_files(folder := download())
        if not (weights and all((folder / name).exists() for name in weights) and has_tokenizer(folder)):
            raise _Incomplete
        return [str(folder), *map(str, folder.rglob("*"))]

    with suppress(_Incomplete):
        paths = list(map(Path, remembered(["downloaded model", 2, pinned, HF_HUB_CACHE], download_and_list)))
        if all(path.exists() for path in paths):
            return paths[0]
    return download()


def download_config(pinned: str) -> Path:
    """The folder with the config.json of `owner/name@commit`. No weights are downloaded."""
    import huggingface_hub

    repo, _, commit = pinned.partition("@")
    cached = huggingface_hub.try_to_load_from_cache(repo, "config.json", revision=commit or None)
    return Path(cached).parent if isinstance(cached, str) else _snapshot(pinned, ["config.json"])


def _snapshot(pinned: str, patterns: list[str]) -> Path:
    import huggingface_hub

    repo, _, commit = pinned.partition("@")
    try:
        folder = huggingface_hub.snapshot_download(
            repo, revision=commit or None, allow_patterns=patterns, ignore_patterns=["*/*", "consolidated*"]
        )
    except OSError as error:
        raise LaneError(f"cannot download {repo}: {error}") from None
    return Path(folder)
