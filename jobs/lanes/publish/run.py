"""Uploads the files of an export in one commit. It imports no JAX."""

import sys
from fnmatch import fnmatch

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError

from launcher.lane import Context, LaneError, Metrics

from ...inputs.models import HUB_TIMEOUT_SECONDS
from .lane import require_export
from .settings import Settings

# Engines load every such file, so those of an earlier upload must not stay beside the new ones.
_WEIGHTS = "model*.safetensors*"
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."


def require_access(settings: Settings) -> None:
    """Finds what would stop the upload before the steps that lead up to it are run."""
    if get_token() is None:
        raise LaneError(f"an upload needs a token of the hub, and there is none. {_LOG_IN}", key="repo")
    try:
        account = HfApi().whoami()
        if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise LaneError(f"the hub's token may only read. {_LOG_IN}", key="repo")
        _existing(settings)
    except LaneError:
        raise
    except (HfHubHTTPError, HFValidationError) as error:
        raise _failed(settings, error) from None
    except Exception as error:  # The type of a network error depends on the hub client's version.
        print(
            f"note: the hub cannot be reached ({type(error).__name__}), so the task checks {settings.repo}.",
            file=sys.stderr,
        )


def run(settings: Settings, context: Context) -> Metrics:
    export, hub = require_export(settings), HfApi()
    folder = settings.model / export.folder
    context.progress("uploading", 0, 0)
    try:
        hub.create_repo(settings.repo, private=settings.private, exist_ok=True)
        if (repository := _existing(settings)) is None:
            raise LaneError(f"the hub does not show {settings.repo} after creating it. {_LOG_IN}", key="repo")
        if repository.private and not settings.private:
            context.warn(f"{settings.repo} is private, and stays so. Make it public in its settings on the hub.")
        there = {file.rfilename for file in repository.siblings or ()} - export.files.keys()
        has_weights = any(fnmatch(name, _WEIGHTS) for name in export.files)
        if stale := sorted(name for name in there if has_weights and fnmatch(name, _WEIGHTS)):
            context.warn(f"the upload replaces {', '.join(stale)}. The repository's history keeps them.")
        operations: list[CommitOperation] = [CommitOperationAdd(name, folder / name) for name in export.files]
        operations += map(CommitOperationDelete, stale)
        commit = hub.create_commit(settings.repo, operations, commit_message=f"Upload the model as {export.target}")
    except LaneError:
        raise
    except Exception as error:  # The type of a network error depends on the hub client's version.
        raise _failed(settings, error) from None
    return {
        "repo": settings.repo,
        "commit": commit.oid,
        "visibility": "private" if repository.private else "public",
        "size_mib": sum(export.files.values()) / 2**20,
    }


def _existing(settings: Settings) -> ModelInfo | None:
    """The repository, if there is one. Refuses a public one for a private upload."""
    try:
        repository = HfApi().model_info(settings.repo, timeout=HUB_TIMEOUT_SECONDS)
    except RepositoryNotFoundError:
        return None
    if settings.private and not repository.private:
        raise LaneError(
            f"{settings.repo} exists, and is public. Set this to false, or name another `repo`.", key="private"
        )
    return repository


def _failed(settings: Settings, error: Exception) -> LaneError:
    is_denied = isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403)
    fix = _LOG_IN if is_denied else "The export is kept. Correct that, and run or resume the job again."
    return LaneError(f"cannot upload to {settings.repo}: {' '.join(str(error).split())} {fix}", key="repo")
