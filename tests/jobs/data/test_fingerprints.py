"""Finding text that a model has seen."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from launcher_jobs.data.fingerprints import Overlap, fingerprint, row_overlaps
from launcher_jobs.model.sequences import Sequences


def windows(tokens, start=1):
    rows = np.reshape(tokens, (-1, 64)).astype(np.int32)
    return Sequences(rows, np.full(len(rows), 64), np.full(len(rows), start), None)


@given(st.integers(0, 63))
def test_overlap_is_found_wherever_the_text_was_cut(offset):
    text = np.random.default_rng(0).integers(0, 1000, 1280)
    seen = fingerprint(windows(text[:640]))
    assert Overlap.ROW in row_overlaps(windows(text[offset : offset + 256]), seen)
    assert row_overlaps(windows(text[640 + offset : 896 + offset]), seen) == [Overlap.NONE] * 4


def test_a_shared_template_is_no_overlap_and_a_shared_prompt_is():
    chats = np.random.default_rng(0).integers(0, 1000, (3, 64))
    chats[:, :30] = 7
    chats[2, :36] = chats[0, :36]
    assert row_overlaps(windows(chats[1:], start=36), fingerprint(windows(chats[0], start=36))) == [
        Overlap.NONE,
        Overlap.ROW,
    ]
