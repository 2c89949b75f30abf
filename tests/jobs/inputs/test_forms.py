"""The forms that a row may have."""

import json
import re

import polars
import pytest
from data_files import read, write_lines
from hypothesis import given
from hypothesis import strategies as st

from launcher.lane import LaneError
from launcher_jobs.inputs.forms import RowParser
from launcher_jobs.inputs.records import BadRow, Chat, Tokens


def says(role, content, **more):
    return {"role": role, "content": content, **more}


SYSTEM, USER, ANSWER = says("system", "be brief"), says("user", "a\nb"), says("assistant", "c")
SHAREGPT = [{"from": "human", "value": "a\nb"}, {"from": "gpt", "value": "c"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def calls(arguments):
    return [{"type": "function", "function": {"name": "add", "arguments": arguments}}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, USER, ANSWER, USER, ANSWER], "id": "x1", "score": 3},
        {"messages": json.dumps([SYSTEM, USER, ANSWER, USER, ANSWER]), "system": "be brief"},
        {"conversations": SHAREGPT * 2, "system": "be brief", "tools": ""},
        {"instruction": "a", "input": "b", "output": "c", "system": "be brief", "history": [["a\nb", "c"]]},
        {"instruction": "a", "context": "b", "response": "c", "system": "be brief", "history": [USER, ANSWER]},
        {"prompt": [SYSTEM, USER, ANSWER, USER], "completion": [ANSWER], "text": None},
        {"prompt": [SYSTEM, says("User", [{"type": "text", "text": "a\n"}, "b"]), ANSWER, USER], "completion": "c"},
    ],
)
def test_one_chat_in_every_form(tmp_path, row):
    assert read(write_lines(tmp_path / "a.jsonl", row)) == [Chat((SYSTEM, USER, ANSWER, USER, ANSWER))]


def test_tool_use_is_kept_whole(tmp_path):
    def messages(arguments):
        asks = says("assistant", None, tool_calls=calls(arguments), reasoning_content="hm")
        return USER, asks, says("tool", "3", tool_call_id="1"), ANSWER

    options = {"enable_thinking": False}
    openai = {"messages": messages('{"x": null}'), "tools": TOOLS, "chat_template_kwargs": options}
    turns = [
        {"from": "function_call", "value": '{"name": "add", "arguments": {}}'},
        {"from": "observation", "value": "3"},
    ]
    sharegpt = {"conversations": [SHAREGPT[0], *turns], "tools": json.dumps(TOOLS)}
    assert read(write_lines(tmp_path / "a.jsonl", openai, sharegpt)) == [
        Chat(messages({"x": None}), TOOLS, options),
        Chat((USER, says("assistant", "", tool_calls=calls({})), says("tool", "3")), TOOLS),
    ]


@pytest.mark.parametrize("writer", ["write_parquet", "write_ipc", "write_ipc_stream"])
def test_the_nulls_that_a_table_adds_to_structs_are_removed(tmp_path, writer):
    chats = [(USER, says("assistant", None, tool_calls=calls(arguments))) for arguments in ({"x": 1}, {"y": "z"})]
    path = tmp_path / ("a.parquet" if writer == "write_parquet" else "a.arrow")
    lines = write_lines(tmp_path / "a.jsonl", *({"messages": chat} for chat in chats))
    getattr(polars.read_ndjson(lines), writer)(path)
    assert read(path) == list(map(Chat, chats))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"input_ids": [5, 6, 7]}, Tokens([5, 6, 7], 1)),
        ({"input_ids": [0, 5, 6, 7, 0], "attention_mask": [0, 1, 1, 1, 0]}, Tokens([5, 6, 7], 1)),
        ({"input_ids": [5, 6, 7, 0], "labels": [-100, -100, 7, -100]}, Tokens([5, 6, 7], 2)),
        ({"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}, Tokens([5, 6, 7], 2)),
    ],
)
def test_token_ids(tmp_path, row, expected):
    assert read(write_lines(tmp_path / "a.jsonl", row)) == [expected]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": "c", "id": "d"}, "not used: chosen, rejected."),
        ({"text": "a", "instruction": "b", "output": "c"}, "not used: instruction, output."),
        ({"messages": [SYSTEM, USER], "system": "another"}, "not used: system."),
        ({"messages": [USER, ANSWER | {"weight": 0}]}, "template reads them: weight."),
        ({"input_ids": [5, 6, 7, 8], "labels": [5, 6, -100, 8]}, "only the last is scored"),
    ],
)
def test_what_is_not_used_gets_one_warning(tmp_path, row, words):
    warnings = []
    read(write_lines(tmp_path / "a.jsonl", row, row), warnings.append)
    assert len(warnings) == 1 and words in warnings[0]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"messages": [says("user", [{"type": "image_url", "image_url": {}}])]}, "part of type 'image_url'"),
        ({"messages": [USER, says("assistant", None)]}, 'has no "content"'),
        ({"messages": [USER, says("assistant", None, tool_calls=calls("{x"))]}, "call to add is text that is not JSON"),
        ({"prompt": "a", "completion": 4}, '"completion" must be a string or'),
        ({"text": "\ud83d"}, "half of a character"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "not shifted"),
        ({"input_ids": [5, 6, 7], "attention_mask": [1, 0, 1]}, "has a gap"),
        ({"turns": [{"speaker": "a"}]}, "Rewrite it"),
    ],
)
def test_a_bad_row_is_refused_or_counted(tmp_path, row, words):
    path, warnings = write_lines(tmp_path / "a.jsonl", {"text": "a"}, row, row, {"text": "b"}), []
    with pytest.raises(LaneError, match=f"a.jsonl, line 2: .*{words}"):
        read(path)
    assert read(path, warnings.append, on_bad_row="skip") == ["a", "b"]
    assert len(warnings) == 1 and "skipped 2 bad rows" in warnings[0]


KEYS = st.sampled_from(
    [
        "messages",
        "text",
        "prompt",
        "completion",
        "conversations",
        "instruction",
        "input",
        "output",
        "history",
        "system",
        "tools",
        "input_ids",
        "labels",
        "role",
        "content",
        "from",
        "value",
        "tool_calls",
        "function",
        "name",
        "arguments",
        "type",
        "chat_template_kwargs",
        "body",
    ]
)
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 7, "", "a", "[1]", "user", "tool", "assistant", USER, SHAREGPT]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(KEYS, VALUES, max_size=4))
def test_any_row_is_read_or_refused_and_advice_on_column_works(row):
    try:
        assert isinstance(RowParser(None).parse(row), str | Chat | Tokens)
    except BadRow as problem:
        if advised := re.search(r"column: (\w+)", str(problem)):
            assert RowParser(advised[1]).parse(row)
