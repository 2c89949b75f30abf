"""A task's output folder: publishing it, checking that it is still what was published, and copying it."""

import ctypes
import os
import shutil
import stat
from collections.abc import Collection
from pathlib import Path

from .records import TaskStatus
from .runs import Run
from .seals import Seal, files_in, seal_path

# With more files than this, flushing the whole file system once is quicker than flushing each.
_MOST_FILES_FLUSHED_SINGLY = 100
_WRITE_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def prepare_to_publish(folder: Path, *, for_cache: bool, trusts_times: bool) -> Seal:
    """The slow part of publishing, which may be abandoned. An output for the cache is made read-only, and flushed."""
    names = []
    for name, status in list(files_in(folder)):
        if stat.S_ISLNK(status.st_mode):
            _make_link_relative(folder / name, folder)
        elif for_cache and stat.S_ISREG(status.st_mode):
            names.append(name)
            if _is_only_ours(status):
                (folder / name).chmod(status.st_mode & ~_WRITE_BITS)
    _flush(folder, names)
    return Seal.of(folder, trusts_times=trusts_times)


def make_writable(folder: Path) -> None:
    """For work that goes on after its publication was cut short."""
    for name, status in files_in(folder):
        if stat.S_ISREG(status.st_mode) and _is_only_ours(status) and not status.st_mode & stat.S_IWUSR:
            (folder / name).chmod(status.st_mode | stat.S_IWUSR)


def _is_only_ours(status: os.stat_result) -> bool:
    """A hard link may lead to one of the user's own files, or into another output, and those keep their modes."""
    return status.st_nlink == 1 and status.st_uid == os.getuid()


def _make_link_relative(link: Path, folder: Path) -> None:
    """A link by absolute path to something in the folder would not survive moving or copying the folder."""
    target = Path(os.path.normpath(link.readlink()))
    if target.is_absolute() and (inside := target.parent.resolve() / target.name).is_relative_to(folder.resolve()):
        link.unlink()
        link.symlink_to(os.path.relpath(inside, link.parent.resolve()))


def _flush(folder: Path, names: Collection[str]) -> None:
    """A full network disk may report its error only here."""
    at_once = len(names) > _MOST_FILES_FLUSHED_SINGLY
    for path in [folder] if at_once else (folder / name for name in names if os.access(folder / name, os.R_OK)):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            if not at_once:
                os.fsync(descriptor)
            elif ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(folder))
        finally:
            os.close(descriptor)


def publish(folder: Path, final: Path, seal: Seal) -> None:
    """The rename is what publishes it. Whatever had that name, such as a damaged output, is replaced."""
    discard(final)
    seal.write(final)
    move(folder, final)


def move(folder: Path, destination: Path) -> None:
    """Leaves a link behind, so that the absolute paths that a task has saved in its files still lead to them."""
    folder.rename(destination)
    folder.symlink_to(os.path.relpath(destination, folder.parent))


def discard(folder: Path) -> None:
    """Removes an output or a working folder, with its seal. Of a link, only the link."""
    seal_path(folder).unlink(missing_ok=True)
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        # Half a folder must not stay under the old name. `gc` removes whatever is left under this one.
        trash = folder.rename(folder.with_name(f".trash-{os.urandom(8).hex()}"))
        shutil.rmtree(trash, ignore_errors=True)


def damage(run: Run, status: TaskStatus) -> str | None:
    """Why a finished task's output is no longer what the task published, or None if it is."""
    folder = run.home.path / str(status.output)
    if not folder.is_dir():
        return "it was removed"
    if status.version is None:
        # The first release made no seals.
        return None
    if (seal := Seal.read(folder)) is None:
        return "its seal was removed or damaged"
    if seal.version != status.version:
        return "a later run has made it again"
    return seal.breach(folder, allows_new_files=status.key is None)


def copy_output(folder: Path, destination: Path) -> Path:
    """A writable copy, which gets its name only when it is whole. A link that leaves the folder becomes a copy too."""
    partial = destination.with_name(f".{destination.name}.{os.urandom(4).hex()}")
    try:
        _copy_tree(folder.resolve(), partial, ())
        return partial.rename(destination)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _copy_tree(source: Path, destination: Path, enclosing: tuple[Path, ...]) -> None:
    """`enclosing` holds the folders whose links led here."""
    shutil.copytree(source, destination, symlinks=True, copy_function=_copy_writable)
    for name, status in list(files_in(source)):
        if not stat.S_ISLNK(status.st_mode) or not (source / name).exists():
            continue
        target, copy = (source / name).resolve(), destination / name
        copy.unlink()
        if target.is_relative_to(source):
            copy.symlink_to(os.path.relpath(target, (source / name).parent))
        elif target.is_file():
            _copy_writable(target, copy)
        elif target.is_dir() and not any(folder.is_relative_to(target) for folder in (source, destination, *enclosing)):
            _copy_tree(target, copy, (source, *enclosing))
        else:
            # Copying a folder that holds this link would never end.
            copy.symlink_to(target)


def _copy_writable(source: str | Path, destination: str | Path) -> None:
    shutil.copy2(source, destination)
    Path(destination).chmod(Path(destination).stat().st_mode | stat.S_IWUSR)
