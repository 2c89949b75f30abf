"""Redacting a stream."""

from hypothesis import given
from hypothesis import strategies as st

from launcher.worker.secrets import redact

TEXT = st.text("abc", max_size=6).map(str.encode)


@given(st.lists(TEXT), st.lists(TEXT.filter(bool), min_size=1, max_size=3))
def test_where_a_stream_is_cut_does_not_change_what_is_redacted(blocks, secrets):
    assert b"".join(redact(blocks, secrets)) == b"".join(redact([b"".join(blocks)], secrets))


@given(st.lists(TEXT), TEXT.filter(bool))
def test_every_occurrence_goes_and_nothing_else(blocks, secret):
    assert b"".join(redact(blocks, [secret])) == b"".join(blocks).replace(secret, b"[secret]")


def test_output_is_not_held_back_without_reason():
    assert next(redact([b"step 1\nhun"], [b"hunter2"])) == b"step 1\n"
