"""Bringing logs and outputs from the far machine into the state folder here. Both use the same relative paths."""

import os
import tarfile
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...base.errors import LaunchError
from ...base.files import write_text
from ...store.outputs import discard, publish
from ...store.records import TaskStatus
from ...store.runs import Run
from ...store.seals import Seal, seal_path
from .channel import Channel
from .messages import LOG_OVERLAP_BYTES

# Beside a log. It holds the task's end, once the log has been fetched after that.
_WHOLE_LOG_FILE = "log.whole"


def incomplete_logs(run: Run, task_ids: Collection[str]) -> dict[str, TaskStatus]:
    """The status of each task whose log may have more on the far machine."""
    statuses = {task_id: run.status(task_id) for task_id in task_ids}
    started = {task_id: status for task_id, status in statuses.items() if status.attempts or status.output}
    return {task_id: status for task_id, status in started.items() if not _is_whole(run, task_id, status)}


def _is_whole(run: Run, task_id: str, status: TaskStatus) -> bool:
    with suppress(FileNotFoundError):
        return (run.task_folder(task_id) / _WHOLE_LOG_FILE).read_text() == _end_of(status)
    return False


def _end_of(status: TaskStatus) -> str:
    return f"{status.state} {status.attempts} {status.finished}"


def fetch_logs(channel: Channel, run: Run, statuses: dict[str, TaskStatus]) -> None:
    ends = {task_id: _last_bytes(run.log(task_id)) for task_id in statuses}
    channel.send(call="send_logs", arguments={"run_id": run.id, "ends": ends})
    while "value" not in (header := channel.receive()):
        with os.fdopen(os.open(run.log(header["task"]), os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            if header["is_replaced"]:
                file.truncate(0)
            # By position, so that two readers of one log write the same bytes to the same place.
            file.seek(header["start"])
            file.writelines(channel.receive_blocks())
    for task_id, status in statuses.items():
        if not status.state.is_active:
            write_text(run.task_folder(task_id) / _WHOLE_LOG_FILE, _end_of(status))


def _last_bytes(log: Path) -> tuple[int, str]:
    """Where they start, and the bytes in hexadecimal."""
    with suppress(FileNotFoundError), log.open("rb") as file:
        start = file.seek(max(0, log.stat().st_size - LOG_OVERLAP_BYTES))
        return start, file.read(LOG_OVERLAP_BYTES).hex()
    return 0, ""


def fetch_output(channel: Channel, run: Run, status: TaskStatus) -> None:
    """The folder gets its name only when it is whole and as its seal says, since it may then be a cache hit."""
    folder = run.home.path / str(status.output)
    partial = folder.with_name(f".{folder.name}.{os.urandom(6).hex()}")
    channel.send(call="send_output", arguments={"run_id": run.id, "status": status})
    try:
        seal_text = channel.receive()["seal"]
        _unpack(channel, partial)
        write_text(seal_path(partial), seal_text)
        seal = Seal.read(partial)
        if seal and (problem := replace(seal, trusts_times=False).breach(partial, allows_new_files=True)):
            raise LaunchError(f"{status.output} did not arrive as it was published: {problem}. Fetch it again.")
        publish(partial, folder, Seal.of(partial, status.version))
    finally:
        discard(partial)


def fetch_unfinished(channel: Channel, run: Run, task_id: str, destination: Path) -> None:
    channel.send(call="send_unfinished", arguments={"run_id": run.id, "task_id": task_id})
    if "value" not in channel.receive():
        discard(destination)
        _unpack(channel, destination)


def _unpack(channel: Channel, folder: Path) -> None:
    folder.mkdir(parents=True)
    stream = channel.receive_stream()
    try:
        with tarfile.open(fileobj=stream, mode="r|") as tar:
            tar.extractall(folder, filter=_as_this_users)
    except tarfile.TarError as error:
        raise LaunchError(f"cannot unpack the output into {folder.parent}: {error}.") from None
    # The padding of the archive, and then the agent's answer.
    stream.read()
    channel.receive()


def _as_this_users(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
    """An output may hold a symbolic link that leads anywhere. Nothing else may lead out of it, or be a device."""
    if member.issym() or member.isfifo():
        return tarfile.tar_filter(member, folder).replace(uid=os.getuid(), gid=os.getgid(), uname="", gname="")
    return tarfile.data_filter(member, folder)
