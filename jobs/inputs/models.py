"""Where a model comes from: a folder, or a hub id pinned to a commit."""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from launcher.lane import LaneError, Rehearsal, Unknowable

from . import HUB_TIMEOUT_SECONDS

type ModelSource = Path | str

MODEL_HELP = "a hub id (`owner/name[@revision]`), a Hugging Face folder, a lalamo folder, or a step's output"

_HUB_ID = re.compile(r"(?P<repo>[\w.-]+/[\w.-]+)(@(?P<revision>\S+))?")
_COMMIT = re.compile(r"[0-9a-f]{40}")


def model_folder(path: Path) -> Path:
    """A step's output stands for the model inside it."""
    return path / "model" if (path / "model" / "config.json").is_file() else path


def read_config(folder: Path, key: str | None = None) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise LaneError(f"cannot read {path} ({error}). Give a Hugging Face or lalamo model folder.", key=key) from None
    if not isinstance(config, dict):
        raise LaneError(f"{path} is not a model config. Give a Hugging Face or lalamo model folder.", key=key)
    return config


def is_lalamo_folder(folder: Path) -> bool:
    return "token_codec_config" in read_config(folder)


def original_model(source: Any, origin: Callable[[Path], Any]) -> Any:
    """A model that exists, from which earlier steps make this one. None if there is no telling."""
    while isinstance(source, Path) and not source.exists():
        source = getattr(origin(source), "model", None)
    return source


def rehearsed_model(source: ModelSource, rehearsal: Rehearsal) -> ModelSource:
    if (found := original_model(source, rehearsal.origin)) is None:
        raise Unknowable("its model has yet to be made, by a step that does not name one")
    return found


def original_config(source: Any, origin: Callable[[Path], Any]) -> dict[str, Any]:
    """The config.json of a model, or of the one that earlier steps make it from. Empty if there is no telling yet."""
    source = original_model(source, origin)
    if isinstance(source, str) and (match := _HUB_ID.fullmatch(source)):
        import huggingface_hub as hub

        found = hub.try_to_load_from_cache(match["repo"], "config.json", revision=match["revision"])
        source = Path(found).parent if isinstance(found, str) else None
    return read_config(model_folder(source)) if isinstance(source, Path) else {}


def pin_model(source: ModelSource, key: str) -> ModelSource:
    """Checks a folder, or resolves a hub id to `owner/name@commit` so that the cache follows the revision."""
    if isinstance(source, Path):
        if source.exists():
            read_config(model_folder(source), key)
        return source
    match = _HUB_ID.fullmatch(source)
    if match is None:
        raise LaneError(f"{source!r} is neither a folder nor a hub id of the form owner/name.", key=key)
    repo, revision = match["repo"], match["revision"] or "main"
    return f"{repo}@{revision if _COMMIT.fullmatch(revision) else _resolve_commit(repo, revision, key)}"


def require_weights(settings: Any) -> None:
    """A rehearsal does without them."""
    for key in ("model", "original"):
        if isinstance(source := getattr(settings, key, None), Path) and source.exists():
            for pattern in ("*.safetensors", "tokenizer.json"):
                if not any((folder := model_folder(source)).glob(pattern)):
                    raise LaneError(f"{folder} has no {pattern}. Save the model and its tokenizer there.", key=key)


_commits: dict[tuple[str, str], str] = {}


def _resolve_commit(repo: str, revision: str, key: str) -> str:
    # Asked once, so that all the steps of a run get the same commit.
    if (repo, revision) not in _commits:
        _commits[repo, revision] = _ask_hub(repo, revision, key)
    return _commits[repo, revision]


def _ask_hub(repo: str, revision: str, key: str) -> str:
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError

    try:
        url = hub.hf_hub_url(repo, "config.json", revision=revision)
        commit = str(hub.get_hf_file_metadata(url, timeout=HUB_TIMEOUT_SECONDS).commit_hash)
        # Only a download by name records what the name stands for, which is needed when the hub is out of reach.
        if commit not in str(hub.try_to_load_from_cache(repo, "config.json", revision=revision)):
            hub.hf_hub_download(repo, "config.json", revision=revision)
        return commit
    except Exception as error:  # The type of a network error depends on the hub client's version.
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            raise LaneError(
                f"{repo} is not a folder here, and the hub gives no such model at revision {revision} (HTTP "
                f"{error.response.status_code}). Check the spelling; for a gated or private model, set HF_TOKEN.",
                key=key,
            ) from None
        downloaded = hub.try_to_load_from_cache(repo, "config.json", revision=revision)
        if not isinstance(downloaded, str):
            raise LaneError(
                f"cannot reach the hub for {repo} ({error}), and it has not been downloaded. "
                "Connect, or give a model folder.",
                key=key,
            ) from None
        commit = Path(downloaded).parent.name
        print(f"note: the hub cannot be reached, so {repo} is the downloaded commit {commit[:12]}.", file=sys.stderr)
        return commit
