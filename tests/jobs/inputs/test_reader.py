"""File formats, folders, globs and shuffling."""

import csv
import json
from unittest import mock

import polars
import pytest
from data_files import read, write_files, write_lines
from hypothesis import given
from hypothesis import strategies as st

from launcher.lane import LaneError
from launcher_jobs.inputs import text as text_module
from launcher_jobs.inputs.data import WeightedSource
from launcher_jobs.inputs.data_checks import check_data
from launcher_jobs.inputs.json_files import json_rows

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(JSON, max_size=5), st.sampled_from([None, 2]), st.booleans(), st.integers(1, 40), st.data())
def test_an_array_reads_as_it_loads_wherever_the_chunks_end(tmp_path_factory, rows, indent, escaped, size, data):
    path, text = tmp_path_factory.mktemp("array") / "a.json", json.dumps(rows, indent=indent, ensure_ascii=escaped)
    with mock.patch.object(text_module, "_READ_BYTES", size):
        path.write_text(text)
        assert [row for _, row in json_rows(path)] == rows
        path.write_text(text[: data.draw(st.integers(1, len(text) - 1))])
        with pytest.raises(LaneError, match="is not JSON"):
            list(json_rows(path))


def test_indented_objects_and_the_line_of_a_mistake(tmp_path):
    (path := tmp_path / "a.json").write_text('{\n "text": "a"\n}\n{\n "text": "b"\n}\n')
    assert read(path) == ["a", "b"]
    path.write_text("[\n" + '{"text": "a"},\n' * 5000 + "{text}]")
    with pytest.raises(LaneError, match="line 5002: this is not JSON"):
        read(path, on_bad_row="skip")


@given(
    st.lists(st.text('a猫 ,;\t"\n', min_size=1).filter(str.strip), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_table_reads_as_it_was_written(tmp_path_factory, texts, delimiter, encoding):
    path = tmp_path_factory.mktemp("table") / "a.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("", " Text"), *enumerate(texts)])
    assert read(path) == texts
    polars.DataFrame({"body": texts, "id": 1}).write_csv(path, separator=delimiter)
    assert read(path, column="body") == texts


def test_the_advice_for_a_table_works(tmp_path):
    (path := tmp_path / "a.tsv").write_text("n\tbody\n1\ta\n2\tb\tc\n")
    with pytest.raises(LaneError, match=r"no column 'text'.*column: NAME.*format: text"):
        read(path)
    with pytest.raises(LaneError, match=r"line 3: it has 3 cells.*on_bad_row: skip"):
        read(path, column="body")
    assert read(path, [].append, column="body", on_bad_row="skip") == ["a"]
    assert read(path, format="text") == [path.read_text()]


def test_a_folder_lists_what_it_leaves_out(tmp_path):
    data = {"license_plates.txt": "a" * 40, "licensed_books/a.txt": "b", "readme_corpus.jsonl": '{"text": "c"}'}
    others = dict.fromkeys(["README.md", "LICENSE-MIT.txt", ".git/d.txt", "e.png", "fetch.py", "index.csv"], "no")
    warnings = []
    assert read(write_files(tmp_path, data | others), warnings.append) == ["a" * 40, "b", "c"]
    assert "e.png, fetch.py, index.csv, .git, LICENSE-MIT.txt, README.md." in warnings[0]


def test_a_folder_of_source_code(tmp_path):
    files, warnings = {"a.py": "import b", "docs/c.md": "c", "package.json": "{}", "src/b.rs": "fn b() {}"}, []
    assert read(write_files(tmp_path, files), warnings.append) == ["import b", "c", "fn b() {}"]
    assert "package.json" in warnings[0]
    assert read(f"{tmp_path}/**/*.rs") == ["fn b() {}"]
    assert read(f"{tmp_path}/**", [].append) == read(tmp_path, [].append)


def test_a_saved_data_set_is_its_training_split(tmp_path):
    state, warnings = json.dumps({"_data_files": [{"filename": "data-0.arrow"}]}), []
    write_files(tmp_path, {"dataset_dict.json": '{"splits": ["test", "train"]}'})
    for split in ("test", "train"):
        write_files(tmp_path / split, {"state.json": state, "dataset_info.json": "{}"})
        polars.DataFrame({"text": [split]}).write_ipc_stream(tmp_path / split / "data-0.arrow")
    assert read(tmp_path, warnings.append) == ["train"] and ": test." in warnings[0]
    assert read(tmp_path / "test") == ["test"]
    (tmp_path / "train/data-0.arrow").unlink()
    with pytest.raises(LaneError, match=r"lacks data-0\.arrow"):
        read(tmp_path)


def test_shuffling_mixes_sorted_files_and_follows_the_seed(tmp_path):
    for name in "ab":
        write_lines(tmp_path / f"{name}.jsonl", *({"text": f"{name}{row:04}"} for row in range(2000)))
    mixed = read(tmp_path, shuffle=True)
    assert sorted(mixed) == read(tmp_path)
    assert mixed == read(tmp_path, shuffle=True) != read(tmp_path, shuffle=True, seed=1)
    assert {text[:2] for text in mixed[:40]} == {"a0", "a1", "b0", "b1"}


def test_shuffling_plain_text_keeps_every_line_whole(tmp_path):
    lines = [f"{row:05}\n" for row in range(20000)]
    (mixed,) = read(write_files(tmp_path, {"a.txt": "".join(lines)}), tokens=8, shuffle=True)
    assert sorted(mixed.splitlines(keepends=True)) == lines
    assert {line[0] for line in mixed.split()[:200]} == {"0", "1"}


def test_planning_reads_past_the_first_file_and_no_further_than_the_lane(tmp_path):
    write_files(tmp_path, {"a.jsonl": '{"text": "a"}', "b.jsonl": "{"})
    assert check_data(tmp_path, "data", 1) == tmp_path
    with pytest.raises(LaneError, match=r"b\.jsonl, line 1"):
        check_data(tmp_path, "data", 2)
    with pytest.raises(LaneError, match=r"every row of .* is bad"):
        check_data((WeightedSource(source=tmp_path / "b.jsonl", on_bad_row="skip"),), "data", 2)


def test_a_globs_files_are_in_the_cache_key_and_plan_warns(workspace, imported):
    step = {"lane": "qad.dataset", "with": {"model": str(imported), "data": "rows/*.jsonl", "samples": 4, "tokens": 8}}
    workspace.write("spec.yaml", json.dumps({"steps": {"data": step}}))
    write_files(workspace.path, {"rows/a.jsonl": '{"text": "the old river", "title": "a bird"}'})
    assert "keys that are not used: title" in workspace.launch("plan", "spec.yaml").stderr
    assert workspace.json("run", "spec.yaml")["tasks"][0]["metrics"]["samples"] == 1
    write_files(workspace.path, {"rows/a.jsonl": '{"text": "the old river"}\n{"text": "a red bird"}'})
    assert workspace.json("run", "spec.yaml")["tasks"][0]["metrics"]["samples"] == 2
