"""Gives a snapshot a git repository of its own, which is the user's as it was at submit.

It has no remote and no hook, so nothing that a job does with git reaches the user's.
"""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from .git import git, try_git

_SUBMODULE_MODE = "160000"
# The settings that decide whether a file counts as changed, and who makes a commit.
_KEPT_SETTINGS = r"^(core\.(filemode|autocrlf|eol|symlinks|ignorecase|abbrev|excludesfile)$|(filter|diff|user)\.)"


def copy_repository(original: Path, copy: Path, *, shares_files: bool) -> None:
    """`copy` has the working files already. Raises `GitFailed`.

    The copy holds the commits, the refs, and the files of HEAD and of the index, so that it outlasts a rebase and a
    `git gc`. With `shares_files`, it reads older versions of files from the original.
    """
    copy.mkdir(parents=True, exist_ok=True)
    object_format = git(original, "rev-parse", "--show-object-format").strip()
    git(copy, "-c", "init.defaultRefFormat=files", "init", "--quiet", "--template=", f"--object-format={object_format}")
    folder = copy / ".git"
    _copy_own_files(original, folder)
    _copy_settings(original, copy)
    head = (try_git(original, "rev-parse", "--verify", "--quiet", "HEAD") or "").strip()
    branch = try_git(original, "symbolic-ref", "--quiet", "HEAD")
    refs = _refs(original, head, all_branches=shares_files)
    index = [entry.partition("\t")[0].split() for entry in git(original, "ls-files", "-sz").split("\0") if entry]
    objects = [name for mode, name, _ in index if mode != _SUBMODULE_MODE]
    if head:
        tips = [head, *(line.partition(" ")[0] for line in refs.splitlines())]
        objects += _objects(original, tips, "--filter=tree:0") + _objects(original, [head], "--no-walk")
    _copy_objects(original, folder, objects)
    (folder / "HEAD").write_text(f"ref: {branch}" if branch else f"{head}\n", errors="surrogateescape")
    (folder / "packed-refs").write_text(refs, errors="surrogateescape")
    # git needs both folders, and an upload leaves out a folder that is empty.
    for name in ("refs", "objects"):
        (folder / name / ".keep").touch()
    if shares_files:
        (folder / "objects/info/alternates").write_bytes(bytes(_git_path(original, "objects")) + b"\n")
    _hide_own_changes(original, copy)


def _git_path(original: Path, name: str) -> Path:
    """Where git keeps one of its files. For a linked work tree or a submodule, that is not in `.git`."""
    return original / git(original, "rev-parse", "--git-path", name).removesuffix("\n")


def _copy_own_files(original: Path, folder: Path) -> None:
    (folder / "info").mkdir(exist_ok=True)
    shared_index = Path(git(original, "rev-parse", "--shared-index-path").strip()).name
    for name in filter(None, ("index", shared_index, "shallow", "info/exclude", "info/attributes")):
        if (path := _git_path(original, name)).is_file():
            # The index keeps its time, by which git notices a file that was edited just after it was written.
            shutil.copy2(path, folder / name)


def _copy_settings(original: Path, copy: Path) -> None:
    listed = try_git(original, "config", "--local", "--null", "--get-regexp", _KEPT_SETTINGS) or ""
    settings = [entry.partition("\n") for entry in listed.split("\0") if entry]
    for name, has_value, value in [*settings, ("gc.auto", "\n", "0")]:
        git(copy, "config", name, value if has_value else "true")


def _refs(original: Path, head: str, *, all_branches: bool) -> str:
    """In the form of a `packed-refs` file. Without `all_branches`, only those that HEAD descends from."""
    if not head:
        return ""
    listing = ["for-each-ref", "--format=%(objectname) %(refname)", *([] if all_branches else [f"--merged={head}"])]
    return git(original, *listing, "refs/heads", "refs/tags", "refs/remotes")


def _objects(original: Path, tips: Iterable[str], option: str) -> list[str]:
    return git(original, "rev-list", "--objects", "--no-object-names", option, "--stdin", given=_lines(tips)).split()


def _copy_objects(original: Path, folder: Path, objects: Iterable[str]) -> None:
    # git writes its temporary files in the repository that it runs in, so this runs in the copy and borrows.
    borrowed = folder / "objects/info/alternates"
    borrowed.write_bytes(bytes(_git_path(original, "objects")) + b"\n")
    if names := _lines(dict.fromkeys(objects)):
        git(folder.parent, "pack-objects", "--quiet", "--window=0", str(folder / "objects/pack/pack"), given=names)
    borrowed.unlink()


def _hide_own_changes(original: Path, copy: Path) -> None:
    """Links that the snapshot has redirected or added are no changes of the user's."""
    modified = set(_names(git(original, "ls-files", "-z", "--modified")))
    redirected = []
    for entry in _names(git(original, "ls-files", "-sz")):
        name = entry.partition("\t")[2]
        if entry.startswith(_SUBMODULE_MODE) and (original / name).is_dir():
            (copy / name).mkdir(parents=True, exist_ok=True)
        elif name not in modified and (copy / name).is_symlink():
            redirected += [name] if (copy / name).readlink() != (original / name).readlink() else []
    git(copy, "update-index", "--assume-unchanged", "-z", "--stdin", given="".join(f"{n}\0" for n in redirected))
    # A pattern such as `data/` ignores a folder, but not the link that stands for it here.
    others = _names(git(copy, "ls-files", "-z", "--others", "--exclude-standard"))
    added = [name for name in others if (copy / name).is_symlink() and not (original / name).is_symlink()]
    with (copy / ".git/info/exclude").open("a", errors="surrogateescape") as file:
        file.write("\n" + _lines("/" + re.sub(r"([*?\[\\ ])", r"\\\1", name) for name in added))
    # The copies have new inodes, which `git diff-index` would take for changes.
    try_git(copy, "update-index", "-q", "--refresh")


def _names(listing: str) -> list[str]:
    return list(filter(None, listing.split("\0")))


def _lines(items: Iterable[str]) -> str:
    return "".join(f"{item}\n" for item in items)
