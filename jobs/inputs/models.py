"""Where a model comes from: a folder, or a hub id pinned to a commit."""

import json
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

from launcher.lane import LaneError, Origin

# This package imports third-party libraries only inside functions. The base install has none of them, and must still
# load the lanes in order to list them and to name the extra that they need.

type ModelSource = Path | str

HUB_TIMEOUT_SECONDS = 20
MODEL_HELP = "a hub id (`owner/name[@revision]`), a Hugging Face folder, a lalamo folder, or a step's output"
HUB_ID = re.compile(r"(?P<repo>[\w.-]+/[\w.-]+)(@(?P<revision>\S+))?")
# The files in which a model's repository has its terms of use.
LICENSE_FILES = ("LICEN[CS]E*", "NOTICE*", "USE_POLICY*")

_COMMIT = re.compile(r"[0-9a-f]{40}")


def model_folder(path: Path) -> Path:
    """The folder with the model's files. A step's output keeps them in `model/`."""
    inner = path / "model"
    return (
        inner if (inner / "config.json").is_file() or (inner.is_dir() and not (path / "config.json").exists()) else path
    )


def hub_repo(source: ModelSource) -> str | None:
    """The `owner/name` of a hub model, and None for a folder."""
    return None if isinstance(source, Path) else source.partition("@")[0]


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


def original_model(source: ModelSource | None, origin: Origin) -> ModelSource | None:
    """Follows outputs that do not exist yet back to the model they will be made from. None if that is unknown."""
    while isinstance(source, Path) and not source.exists():
        source = getattr(origin(source), "model", None)
    return source


def original_config(model: ModelSource, origin: Origin) -> dict[str, Any]:
    """The config.json of a model, or of the model it will be made from. Empty if that cannot be read yet."""
    source = original_model(model, origin)
    if isinstance(source, str) and (match := HUB_ID.fullmatch(source)):
        import huggingface_hub as hub

        cached = hub.try_to_load_from_cache(match["repo"], "config.json", revision=match["revision"])
        source = Path(cached).parent if isinstance(cached, str) else None
    return read_config(model_folder(source)) if isinstance(source, Path) else {}


def pin_model(source: ModelSource, key: str) -> ModelSource:
    """Checks a folder, or resolves a hub id to `owner/name@commit` so that the cache follows the revision."""
    if isinstance(source, Path):
        if source.exists():
            read_config(model_folder(source), key)
        return source
    match = HUB_ID.fullmatch(source)
    if match is None:
        raise LaneError(f"{source!r} is neither a folder nor a hub id of the form owner/name.", key=key)
    repo, revision = match["repo"], match["revision"] or "main"
    try:
        return f"{repo}@{revision if _COMMIT.fullmatch(revision) else _resolve_commit(repo, revision)}"
    except LaneError as error:
        raise LaneError(str(error), key=key) from None


def require_weights(settings: object) -> None:
    """Refuses a model folder that lacks weights or a tokenizer. `run` needs them, while a rehearsal does not."""
    for key in ("model", "original"):
        if isinstance(source := getattr(settings, key, None), Path) and source.exists():
            folder = model_folder(source)
            # A Hugging Face folder may hold its tokenizer in other files, which tokens/checking.py looks for.
            for pattern in ("*.safetensors", "tokenizer.json") if is_lalamo_folder(folder) else ("*.safetensors",):
                if not any(folder.glob(pattern)):
                    raise LaneError(f"{folder} has no {pattern}. Save the model and its tokenizer there.", key=key)


@cache
def _resolve_commit(repo: str, revision: str) -> str:
    """The commit that a revision names. It is cached so that all steps of a run get the same commit."""
    import huggingface_hub as hub

    try:
        url = hub.hf_hub_url(repo, "config.json", revision=revision)
        commit = str(hub.get_hf_file_metadata(url, timeout=HUB_TIMEOUT_SECONDS).commit_hash)
        # The cache learns which commit a revision names only from a download by that name. Offline runs rely on it.
        if commit not in str(hub.try_to_load_from_cache(repo, "config.json", revision=revision)):
            hub.hf_hub_download(repo, "config.json", revision=revision)
        return commit
    except Exception as error:  # The type of a network error depends on the hub client's version.
        if isinstance(error, hub.errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            raise LaneError(
                f"{repo} is not a folder here, and the hub gives no such model at revision {revision} (HTTP "
                f"{error.response.status_code}). Check the spelling; for a gated or private model, set HF_TOKEN."
            ) from None
        downloaded = hub.try_to_load_from_cache(repo, "config.json", revision=revision)
        if not isinstance(downloaded, str):
            raise LaneError(
                f"cannot reach the hub for {repo} ({error}), and it has not been downloaded. "
                "Connect, or give a model folder."
            ) from None
        commit = Path(downloaded).parent.name
        print(f"note: the hub cannot be reached, so {repo} is the downloaded commit {commit[:12]}.", file=sys.stderr)
        return commit
