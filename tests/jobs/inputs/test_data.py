"""Parquet, folders, hub data sets and mixtures."""

import gzip
import json
from collections import Counter

import polars
import pytest
from data_files import read
from hub_server import COMMIT, serving_hub
from hypothesis import given
from hypothesis import strategies as st
from random_model import made_up_text
from stock import write_records

from launcher.lane import LaneError
from launcher_jobs.data.tokenizing import RowReader
from launcher_jobs.inputs.data import WeightedSource
from launcher_jobs.inputs.data_checks import check_data
from launcher_jobs.lanes.evaluate.overlap import check_held_out

TURNS = [{"role": "user", "content": "the river"}, {"role": "assistant", "content": "a bird"}]


def test_parquet_reads_as_json_lines_do(tmp_path):
    records = [{"text": f"line {row}", "messages": None} for row in range(5000)] + [{"text": None, "messages": TURNS}]
    polars.DataFrame(records, infer_schema_length=None).write_parquet(tmp_path / "a [1].parquet")
    lines = write_records(tmp_path / "a.jsonl", *records)
    (tmp_path / "a.JSONL.gz").write_bytes(gzip.compress(lines.read_bytes()))
    expected = read(lines)
    assert len(expected) == 5001 and expected[-1].messages[-1]["content"] == "a bird"
    assert read(tmp_path / "a [1].parquet") == read(tmp_path / "a.JSONL.gz") == expected


def test_another_column(tmp_path):
    path = write_records(tmp_path / "a.jsonl", {"body": "a town", "text": "no"}, {"body": TURNS})
    text, chat = read(path, column="body")
    assert (text, chat.messages[-1]["content"]) == ("a town", "a bird")
    with pytest.raises(LaneError, match="line 1: it has no 'content'"):
        check_data((WeightedSource(source=path, column="content"),), "data", 4)


def test_a_folder_is_its_data_files_by_name(model, tmp_path):
    for name, text in {
        "b/c.txt": "the town",
        "a.md": "a bird",
        "README.md": "no",
        ".git/d.txt": "no",
        "e.png": "no",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    write_records(tmp_path / "f.jsonl", {"text": "ten red"})
    rows = RowReader(check_data(tmp_path, "data", 9), model.token_codec, "", 16, [].append).first(9)
    assert [model.token_codec.decode_tokens(row.ids) for _, row in rows] == ["a bird", "the town", "ten red"]
    with pytest.raises(LaneError, match="is the training text"):
        check_held_out(tmp_path / "b/c.txt", ("builtin:prompts", WeightedSource(source=tmp_path)), 9)
    (tmp_path / "none").mkdir()
    with pytest.raises(LaneError, match="holds no data"):
        check_data(tmp_path / "none", "data", 9)


@given(st.lists(st.floats(0.1, 10), min_size=1, max_size=4), st.integers(1, 60))
def test_every_start_of_a_mixture_is_in_proportion(model, texts, weights, samples):
    data = tuple(WeightedSource(source=texts / "train.txt", weight=weight) for weight in weights)
    taken = Counter(source for source, _ in RowReader(data, model.token_codec, "", 8, pytest.fail).first(samples))
    assert all(abs(taken[index] - samples * weight / sum(weights)) < 1.5 for index, weight in enumerate(weights))


def test_a_mixture_reports_what_each_source_gave(run_lane, imported, texts, dataset, tmp_path):
    short, warnings = write_records(tmp_path / "a.jsonl", {"text": " the" * 5}), []
    data = (WeightedSource(source=texts / "test.txt", weight=3), dataset, short)
    output, counts = run_lane(
        "qad.dataset", {"warn": warnings.append}, model=imported, data=data, samples=13, tokens=24
    )
    by_source = json.loads((output / "provenance.json").read_text())["counts"]["by_source"]
    assert [(each["samples"], each["tokens"]) for each in by_source] == [(9, 216), (3, 72), (1, 5)]
    assert counts == {"samples": 13, "tokens": 293} and "a.jsonl ends after 1 sequences" in warnings[0]


@pytest.fixture
def hub(workspace):
    text = json.dumps({"text": made_up_text(1, 200)}).encode()
    files = {"README.md": b"Tales.", **{f"data/{name}.jsonl": text for name in ("test", "train-0", "train-1")}}
    with serving_hub(workspace, {"datasets/lab/tales": files}) as downloaded:
        yield COMMIT, downloaded


def test_a_hub_data_set_is_pinned_and_downloaded_only_as_far_as_needed(workspace, hub, imported, texts):
    commit, downloaded = hub
    data = [{"source": "hf://datasets/lab/tales", "weight": 3}, str(texts / "test.txt")]
    step = {"lane": "qad.dataset", "with": {"model": str(imported), "data": data, "samples": 4, "tokens": 32}}
    workspace.write("spec.yaml", json.dumps({"steps": {"data": step}}))
    (task,) = workspace.json("run", "spec.yaml")["tasks"]
    assert task["metrics"] == {"samples": 4, "tokens": 128} and downloaded == ["data/train-0.jsonl"]
    assert f"3 sequences and 96 tokens from hf://datasets/lab/tales@{commit}/" in workspace.launch("logs").stdout
    for source, message in (
        ("lab/tales/valid*", "It has: data/test.jsonl"),
        ("lab/none", "does not give the data set"),
    ):
        assert (
            message
            in workspace.launch("plan", "spec.yaml", f"steps.data.with.data=hf://datasets/{source}", status=2).stderr
        )
