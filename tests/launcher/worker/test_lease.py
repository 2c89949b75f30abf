"""An earlier worker cannot write once a later one has its task."""

import errno
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.base import files
from launcher.store.outputs import prepare_to_publish, publish
from launcher.worker.lease import Lease, Superseded, revoke


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 11)), min_size=1, max_size=6, unique=True))
def test_in_whatever_order_workers_start_only_the_latest_can_write(ranks):
    with tempfile.TemporaryDirectory() as name:
        status, leases, writers = Path(name, "status.json"), [], []
        for rank in ranks:
            with suppress(Superseded):
                leases.append((rank, Lease(status.parent, rank)))
        for rank, lease in leases:
            with suppress(Superseded):
                lease.write_text(status, str(rank))
                writers.append(rank)
        assert writers == [max(ranks)] and status.read_text() == str(max(ranks))


def test_a_worker_that_wakes_just_before_publishing_leaves_the_newer_output(tmp_path):
    def ready_to_publish(rank):
        lease, folder = Lease(tmp_path / "task", rank), tmp_path / str(rank)
        folder.mkdir()
        (folder / "result").write_text(str(rank))
        seal = prepare_to_publish(folder, for_cache=False, trusts_times=True)
        return lease.guard(folder), lease.guard(tmp_path / "output"), seal

    old, new = ready_to_publish((1, 0)), ready_to_publish((1, 1))
    publish(*new)
    seal = (tmp_path / "output.seal").read_bytes()
    with pytest.raises(FileNotFoundError):
        publish(*old)
    assert (tmp_path / "output/result").read_text() == "(1, 1)" and (tmp_path / "output.seal").read_bytes() == seal


def test_only_a_worker_that_did_not_end_in_order_counts_as_abandoned(tmp_path):
    Lease(tmp_path, (1, 0)).release()
    assert Lease(tmp_path, (1, 1)).abandoned() == []
    revoke(tmp_path)
    assert [path.name for path in Lease(tmp_path, (2, 0)).abandoned()] == ["worker.1.1.revoked"]


def test_a_record_is_opened_again_after_a_stale_handle(tmp_path, monkeypatch):
    """No NFS is at hand, so its error is raised in its place."""
    errors, open_regular = [OSError(errno.ESTALE, "Stale file handle")] * 2, files.open_regular

    def stale_at_first(path):
        if errors:
            raise errors.pop()
        return open_regular(path)

    monkeypatch.setattr(files, "open_regular", stale_at_first)
    files.write_json(tmp_path / "record", [1])
    assert files.read_json(list[int], tmp_path / "record") == [1] and not errors
