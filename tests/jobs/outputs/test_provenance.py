"""The hashes of seen text on disk."""

from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from launcher_jobs.outputs import provenance
from launcher_jobs.outputs.provenance import read_seen, write_seen


@given(st.lists(st.lists(st.integers(0, 2**64 - 1) | st.sampled_from([0, 2**63]), max_size=30), max_size=4))
def test_fingerprints_are_merged_in_bounded_memory(tmp_path_factory, parts):
    folder = tmp_path_factory.mktemp("seen")
    with mock.patch.object(provenance, "_HASHES_IN_MEMORY", 8):
        write_seen(folder, (np.array(part, np.uint64) for part in parts))
    assert read_seen(folder).tolist() == sorted({value for part in parts for value in part})
