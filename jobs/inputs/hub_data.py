"""Data sets on the Hugging Face hub: pinning one to a commit, choosing its files and downloading them."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path, PurePath

from launcher.lane import LaneError

from .file_kinds import file_kind, is_about_the_data
from .hub_assets import remembered
from .models import HUB_TIMEOUT_SECONDS

_HUB_DATA = re.compile(r"hf://datasets/(?P<repo>[\w.-]+/[\w.-]+)(@(?P<revision>[^/\s]+))?(/(?P<files>.*))?")
_TRAINING_FILE = re.compile(r"(?<![a-z])train")
# A data set often holds the same rows in several formats, so only the first of these groups that it has is read.
_PREFERRED_KINDS = (("text", "json", "parquet"), ("arrow",), ("csv",), ("code",))


def is_hub_data(source: object) -> bool:
    return isinstance(source, str) and bool(_HUB_DATA.fullmatch(source))


def pin_hub_data(source: str) -> str:
    match = _HUB_DATA.fullmatch(source)
    assert match is not None
    return f"hf://datasets/{match['repo']}@{_listing(source)[0]}/{match['files'] or ''}"


def hub_files_left_out(source: str) -> list[Path]:
    return list(map(Path, _listing(source)[2]))


@cache
def _listing(source: str) -> tuple[str, list[str], list[str]]:
    """A hub data set's commit, selected files and left-out files. It is cached so that all steps get one commit."""
    match = _HUB_DATA.fullmatch(source)
    assert match is not None
    ask = partial(_commit_and_files, match["repo"], match["revision"])
    # A commit's files never change, so a node with no network can use the submitter's list.
    is_pinned = re.fullmatch("[0-9a-f]{40}", match["revision"] or "")
    commit, *files = remembered(["data set files", 1, match["repo"], match["revision"]], ask) if is_pinned else ask()
    every_name = sorted(name for name in files if _may_be_data(PurePath(name)))
    if pattern := match["files"]:
        names = [
            name for name in every_name if fnmatchcase(name, pattern) or name.startswith(pattern.rstrip("/") + "/")
        ]
    else:
        names = every_name
    for kinds in _PREFERRED_KINDS:
        selected = [name for name in names if file_kind(PurePath(name)) in kinds]
        if not pattern:
            names_train = any(map(_TRAINING_FILE.search, filter(_has_rows_or_text, names)))
            selected = list(filter(_TRAINING_FILE.search, selected)) if names_train else selected
        if selected:
            return commit, selected, sorted(set(names).difference(selected))
    raise LaneError(f"{source} matches no data file. It has: {', '.join(every_name[:8]) or 'none'}.")


def _commit_and_files(repo: str, revision: str | None) -> list[str]:
    import huggingface_hub as hub  # The base install lacks it: see the note in models.py.

    try:
        info = hub.HfApi().dataset_info(repo, revision=revision, timeout=HUB_TIMEOUT_SECONDS)
    except Exception as error:  # The type of a network error depends on the hub client's version.
        raise LaneError(
            f"the hub does not give the data set {repo} ({str(error).splitlines()[0]}). Check the spelling "
            "and the network; for a gated or private one, set HF_TOKEN."
        ) from None
    return [str(info.sha), *(file.rfilename for file in info.siblings or ())]


def _may_be_data(path: PurePath) -> bool:
    return not is_about_the_data(path) and not any(part.startswith(".") for part in path.parts)


def _has_rows_or_text(name: str) -> bool:
    return file_kind(PurePath(name)) not in (None, "code", "packed")


def hub_downloads(source: str) -> Iterator[Path]:
    """The selected files, by name. Each is downloaded only when it is reached."""
    import huggingface_hub as hub  # The base install lacks it: see the note in models.py.

    repo = source.removeprefix("hf://datasets/").partition("@")[0]
    commit, names, _ = _listing(source)
    for name in names:
        try:
            path = hub.hf_hub_download(repo, name, repo_type="dataset", revision=commit)
        except Exception as error:
            raise LaneError(f"cannot download {name} of {repo}: {error}") from None
        yield Path(path)
