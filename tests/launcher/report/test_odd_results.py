"""Whatever a child leaves as metrics, curves, warnings or progress is shown briefly, and breaks nothing."""

import contextlib
import csv
import io
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from workspaces import by_id

from launcher.cli.commands.report import report
from launcher.cli.commands.status import status
from launcher.cli.render.summary import describe_progress
from launcher.spec.schema import Task
from launcher.store.curves import read_curves
from launcher.store.home import Home
from launcher.store.metrics import read_metrics, read_warnings, with_output
from launcher.store.records import RunRecord, State, TaskStatus
from launcher.store.runs import Run

ODD = ["\ud800", "\udcff", "\0", "\x1b[2J", "\u202e", "\r\n", "=1", "é" * 5000, "task", "metrics.task", "vars.x", ""]
TEXT = st.text(max_size=8) | st.sampled_from(ODD)
NUMBER = st.floats() | st.integers() | st.sampled_from([10**299, 10**400, -(10**4000), 1e-322, 1.7e308])
LARGE = st.sampled_from([[0.5] * 20_000, {str(n): n for n in range(3000)}, json.loads("[" * 400 + "]" * 400)])
VALUE = st.recursive(
    st.none() | st.booleans() | NUMBER | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=6,
)
OBJECT = st.dictionaries(TEXT, VALUE | LARGE, max_size=6)
ENCODING = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
CURVE_LINE = st.builds(lambda step, rest: {**rest, "step": step}, NUMBER, st.dictionaries(TEXT, NUMBER)) | VALUE


def saved(text):
    return st.builds(lambda text, encoding: text.encode(encoding, "surrogatepass"), text, ENCODING) | st.binary()


def strict_json(text):
    def refuse(constant):
        raise AssertionError(constant)

    document = json.loads(text, parse_constant=refuse)
    json.dumps(document, ensure_ascii=False, allow_nan=False).encode()
    return document


def one_task(folder):
    run, task = Run.reserve(Home(Path(folder))), Task(id="a", step="a", command=("true",), point={"vars.x": 1})
    run.publish(RunRecord(name="odd", spec="spec.yaml", directory=".", backend="local", created=0, tasks=(task,)))
    (output := run.task_folder("a") / "output").mkdir(parents=True)
    return run, output


def printed(verb, *arguments):
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", newline="") for _ in range(2))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        verb.main(arguments, standalone_mode=False)
    out.seek(0), err.seek(0)
    return out.read(), err.read()


@settings(max_examples=60)
@given(
    saved(st.builds(json.dumps, OBJECT | VALUE, ensure_ascii=st.booleans())),
    saved(st.lists(CURVE_LINE.map(json.dumps), max_size=4).map("\n".join)),
    saved(st.lists(TEXT, max_size=30).map("\n".join)),
)
def test_no_file_of_results_breaks_or_floods_a_verb(metrics, curves, warnings):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAUNCH_HOME", folder)
        run, output = one_task(folder)
        for name, data in {"metrics.json": metrics, "curves.jsonl": curves, "launch-warnings.txt": warnings}.items():
            (output / name).write_bytes(data)
        run.set_status("a", with_output(TaskStatus(state=State.SUCCEEDED), run.home, output))
        for verb in (status, report):
            text, document = "".join(printed(verb)), printed(verb, "--json")[0]
            assert len(text) < 20_000 and not set(text) & set("\0\x1b\r\u202e") and len(document) < 150_000
            assert strict_json(document)["tasks"][0]["state"] == "succeeded"
        header, row = csv.reader(io.StringIO(printed(report, "--csv")[0]))
        assert len(header) == len(row) == 9 + len(run.status("a").metrics) and (row[0], row[8]) == ("a", "1")
        assert (run.folder / "report.html").stat().st_size < 200_000


PLAIN_TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=20)
ORDINARY = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | PLAIN_TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(PLAIN_TEXT, inner),
    max_leaves=12,
)


@given(st.dictionaries(PLAIN_TEXT, ORDINARY, max_size=5), ENCODING)
def test_ordinary_metrics_are_kept_exactly(metrics, encoding):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_text(json.dumps(metrics, ensure_ascii=False), encoding)
        assert read_metrics(Path(file.name)) == (metrics, None)


@given(st.fixed_dictionaries({"label": TEXT | VALUE, "done": NUMBER | VALUE, "total": NUMBER, "ends": NUMBER}) | VALUE)
def test_any_progress_is_one_short_line(progress):
    with tempfile.TemporaryDirectory() as folder:
        run, _ = one_task(folder)
        run.progress_file("a").write_text(json.dumps(progress))
        line = describe_progress(run.progress("a"))
        assert len(line.encode()) < 400 and "\n" not in line


def test_small_metrics_outlast_large_ones(tmp_path):
    (path := tmp_path / "metrics.json").write_text(json.dumps({"all": list(range(10**5)), "loss": 0.5, "top": [1, 2]}))
    metrics, warning = read_metrics(path)
    assert metrics == {"all": "[100000 values]", "loss": 0.5, "top": [1, 2]} and str(path) in warning


def test_many_warnings_end_in_one_that_names_the_file(tmp_path):
    (path := tmp_path / "warnings").write_text("".join(f"warning {n}\n" for n in range(10**6)))
    *first, last = read_warnings(path)
    assert first == [f"warning {n}" for n in range(20)] and str(path) in last


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_huge_curve_is_sampled_from_end_to_end(tmp_path, encoding):
    run, output = one_task(tmp_path)
    lines = (f'{{"step": {n}, "loss": {2 * n}, "text": "{"x" * 900}"}}\n' for n in range(20_000))
    (output / "curves.jsonl").write_text("".join(lines), encoding)
    curves = read_curves(run, "a", with_output(TaskStatus(), run.home, output))
    points = curves.by_name["loss"]
    assert "samples" in curves.omission and points[0][0] < 100 and points[-1][0] == 19_999
    assert all(abs(loss - 2 * step) < 400 for step, loss in points)


def test_the_curves_of_an_unfinished_task_are_in_its_working_folder(tmp_path):
    run, _ = one_task(tmp_path)
    for key, name in {"one": "one.partial", "two": f"two.{run.id}.partial"}.items():
        (run.home.cache / name).mkdir()
        (run.home.cache / name / "curves.jsonl").write_text(json.dumps({"step": 1, key: 2}))
        assert read_curves(run, "a", TaskStatus(key=key)).by_name == {key: [(1, 2)]}


def test_files_that_cannot_be_read_are_named_once(workspace):
    makers = {"pipe": "mkfifo", "folder": "mkdir", "huge": "truncate -s 2G", "endless": "ln -s /dev/zero"}
    files = "metrics.json curves.jsonl launch-warnings.txt"
    scripts = {step: f"cd $LAUNCH_OUTPUT; for name in {files}; do {make} $name; done" for step, make in makers.items()}
    workspace.write("wide.json", json.dumps({f"class {n}": n for n in range(50_000)}))
    workspace.write("deep.json", '{"a":' * 100_000 + "1" + "}" * 100_000)
    scripts |= {step: f"cp {step}.json $LAUNCH_OUTPUT/metrics.json" for step in ("wide", "deep")}
    steps = {step: {"command": ["sh", "-c", script]} for step, script in scripts.items()}
    workspace.write("spec.yaml", json.dumps({"steps": steps}))
    tasks = by_id(workspace.json("run", "spec.yaml"))
    for verb in ("status", "report"):
        result = workspace.launch(verb)
        assert len(result.stdout + result.stderr) < 12_000
        assert all(result.stderr.count(f"{task['output']}/metrics.json") == 1 for task in tasks.values())
    assert all(f"{tasks[step]['output']}/curves.jsonl" in result.stderr for step in ("pipe", "huge"))
