"""Reading data files, however they were saved."""

import gzip
import json
from unittest import mock

import pytest
from data_files import read
from hypothesis import given
from hypothesis import strategies as st

from launcher.lane import LaneError
from launcher_jobs.inputs import text as text_module
from launcher_jobs.inputs.data_checks import check_data
from launcher_jobs.inputs.records import Chat
from launcher_jobs.inputs.text import read_text


@given(
    st.lists(st.text(min_size=1), min_size=1, max_size=4),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_records_read_the_same_however_the_file_was_saved(tmp_path_factory, prompts, encoding, ending):
    path = tmp_path_factory.mktemp("records") / "a.JSONL"
    path.write_bytes(
        ending.join(json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in prompts).encode(encoding)
    )
    assert read(path) == [Chat(({"role": "user", "content": prompt},)) for prompt in prompts]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.txt", b" \n", "is empty"),
        ("a.jsonl", b"", "is empty"),
        ("a.txt", "café".encode("latin-1"), "Save it as UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "line 3: this is not JSON"),
        ("a.jsonl", b'{"txet": "a"}', "line 1: it must be .* It has txet"),
        ("a.jsonl.gz", b"\x1f\x8b\x08", "not a whole gzip file"),
        ("a.parquet", b"PAR1 and no more", "not a whole Parquet file"),
        ("a.jsonl", b'{"messages": [{"role": "robot", "content": "a"}]}', 'needs a "role"'),
    ],
)
def test_unusable_files_are_refused_before_the_run(tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(LaneError, match=message) as caught:
        check_data(tmp_path / name, "data", 8)
    assert name in str(caught.value) and caught.value.key == "data"


@given(
    st.text("a é猫😀\r\n\u2028\x85", max_size=40),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"]),
    st.booleans(),
    st.integers(1, 9),
)
def test_text_reads_as_python_opens_it_wherever_the_chunks_end(tmp_path_factory, text, encoding, compressed, size):
    path = tmp_path_factory.mktemp("text") / ("a.txt.gz" if compressed else "a.txt")
    is_utf16 = "16" in encoding
    contents = ("\ufeff" * is_utf16 + text).encode(encoding)
    path.write_bytes(gzip.compress(contents) if compressed else contents)
    with (gzip.open if compressed else open)(path, "rt", encoding="utf-16" if is_utf16 else "utf-8-sig") as file:
        lines = file.readlines()
    with mock.patch.multiple(text_module, _READ_BYTES=size, _PIECE_CHARACTERS=size + 1):
        pieces = list(read_text(path))
    assert "".join(pieces) == "".join(lines)
    assert list(filter(None, text_module.split_lines(pieces))) == lines


@pytest.mark.parametrize("contents", [b"\xff\xfea\x00b", b"caf\xc3", b"\xfe\xff\xd8\x00\x00a"])
def test_text_with_a_broken_character_is_refused(tmp_path, contents):
    (tmp_path / "a.txt").write_bytes(contents)
    with pytest.raises(LaneError, match="not UTF-8 or UTF-16 text"):
        list(read_text(tmp_path / "a.txt"))
