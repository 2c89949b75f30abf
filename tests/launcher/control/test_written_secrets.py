"""A secret's value reaches no record, report or terminal."""

import base64
import json
import os
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from workspaces import by_id

from launcher.base import secrets

TOKEN = 'hf_Not/A "Real"+Token12345'
# Every spelling but base64 has this in it.
CORE = "Token12345"
CHILD = """
    import base64, json, os, sys, urllib.parse
    token, output = os.environ["TOKEN"], os.environ["LAUNCH_OUTPUT"]
    forms = [token, urllib.parse.quote(token), json.dumps(token), base64.b64encode(f"me:{token}".encode()).decode()]
    print(*forms)
    metrics = {"loss": 0.5, token: 1, "nested": [{token: forms}], "cut": "x" * 1975 + token + "x" * 50}
    json.dump(metrics, open(f"{output}/metrics.json", "w", encoding="utf-16"))
    json.dump({"step": 1, f"loss of {token}": 2}, open(f"{output}/curves.jsonl", "w"))
    print(*forms, sep="\\n", file=open(f"{output}/launch-warnings.txt", "w"))
    sys.exit(int(sys.argv[1]))
"""


def leaks(text):
    return CORE in text or "hf_Not" in text or base64.b64encode(f"me:{TOKEN}".encode()).decode()[4:-4] in text


def leaking_files(workspace):
    files = (path for path in (workspace.path / ".launch").rglob("*") if path.is_file())
    return [path for path in files if leaks(path.read_bytes().replace(b"\0", b"").decode(errors="replace"))]


@given(st.text(min_size=8).filter(lambda text: "\0" not in text and len(text.strip()) > 7), st.binary(), st.binary())
def test_each_spelling_is_hidden_wherever_it_stands(value, before, after):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(secrets, "_declared", {"A_SECRET"})
        patch.setenv("A_SECRET", value)
        encoded = (
            encode(before + os.fsencode(value) + after) for encode in (base64.b64encode, base64.urlsafe_b64encode)
        )
        for text in (value, json.dumps([value]), quote(value), repr(value), *map(bytes.decode, encoded)):
            hidden = secrets.hide_in_childs_text(f"<{text}>")
            assert secrets.MARK in hidden and secrets.hide_in_childs_text(hidden) == hidden


def test_a_short_value_is_hidden_only_as_a_word_of_the_childs(monkeypatch):
    monkeypatch.setattr(secrets, "_declared", {"PIN"})
    monkeypatch.setenv("PIN", "42")
    assert secrets.hide_in_childs_text("42 of 420, 0.42 and top42") == "[secret] of 420, 0.42 and top42"
    assert secrets.hide("42") == "42"


def test_what_a_child_reports_is_safe_to_show_without_the_variable(workspace):
    workspace.write("child.py", CHILD)
    steps = {"a": {"command": ["python", "child.py", "0"], "cache": True}}
    declaring = {"other": {"command": ["true"], "secrets": ["TOKEN"]}}
    workspace.write(
        "spec.yaml", json.dumps({"steps": steps | declaring, "env": {"XLA_FLAGS": "--xla_dump_hlo_as_text"}})
    )
    workspace.env |= {"TOKEN": TOKEN, "XLA_FLAGS": f"--xla_dump_to={quote(TOKEN)}"}
    results = [workspace.launch(*words) for words in (["plan", "spec.yaml"], ["run", "spec.yaml", "--json"])]
    del workspace.env["TOKEN"], workspace.env["XLA_FLAGS"]
    results += [workspace.launch(*words) for words in (["status"], ["logs"], ["report"], ["report", "--csv"])]
    assert "loss of [secret]" in next(workspace.path.glob(".launch/runs/*/report.html")).read_text()
    hit = by_id(workspace.json("run", "spec.yaml", "steps.other=null"))["a"]
    assert hit["state"] == "cached" and hit["metrics"]["loss"] == 0.5 and hit["metrics"]["[secret]"] == 1
    assert not any(leaks(result.stdout + result.stderr) for result in results) and not leaks(json.dumps(hit))
    assert leaking_files(workspace) == []


def test_an_unfinished_tasks_curves_are_drawn_only_where_the_secret_can_be_hidden(workspace):
    workspace.write("child.py", CHILD)
    workspace.write("spec.yaml", "secrets: [TOKEN]\nsteps: {a: {command: [python, child.py, '1']}}")
    workspace.env["TOKEN"] = TOKEN
    assert not leaks(workspace.launch("run", "spec.yaml", status=1).stderr)
    workspace.launch("report", "-o", "with.html")
    del workspace.env["TOKEN"]
    assert "TOKEN is not set here" in workspace.launch("report", "-o", "without.html").stderr
    pages = [(workspace.path / name).read_text() for name in ("with.html", "without.html")]
    assert "loss of [secret]" in pages[0] and not any(map(leaks, pages))


@pytest.mark.parametrize(
    "words",
    [
        ["name=${oc.env:TOKEN}"],
        ["vars.word=${oc.env:TOKEN}"],
        ["sweep.vars.word=[one, '${oc.env:TOKEN}']"],
        ["resources.cpus=${oc.env:TOKEN}"],
        [f"vars.wrod={TOKEN}"],
        [TOKEN],
        ["--on", "held"],
        ["--on", "wrong"],
    ],
)
def test_a_job_that_holds_one_is_refused_without_quoting_it(workspace, words):
    workspace.write("base.yaml", "vars: {word: one}\nsteps: {a: {command: [echo, '${vars.word}'], secrets: [TOKEN]}}")
    workspace.write("spec.yaml", "extends: base.yaml")
    sites = {"held": {"backend": "slurm", "account": TOKEN}, "wrong": {"backend": "slurm", "max_parallel": TOKEN}}
    workspace.write("launch-site.yaml", json.dumps({"sites": sites}))
    workspace.env["TOKEN"] = TOKEN
    result = workspace.launch("run", "spec.yaml", *words, "--json", status=2)
    assert "secret" in result.stderr and not leaks(result.stdout + result.stderr) and leaking_files(workspace) == []
