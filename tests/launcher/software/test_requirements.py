"""A step's own environment and working folder. uv is real, and the packages are wheels that the tests write."""

import json
import re
import sys
import zipfile
from pathlib import Path

import pytest
from experiments import site_for
from hypothesis import given
from hypothesis import strategies as st
from sites import Site, shell
from workspaces import T4, by_id, states

from launcher.software.requirements import read_requirements

OFFLINE = ["--no-index", "--find-links wheels"]
PRINTS_VERSION = ["python", "-c", "import tiny; print(tiny.VERSION)"]


def write_wheel(workspace, name="tiny", version="1.0"):
    (folder := workspace.path / "wheels").mkdir(exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", f"VERSION = {version!r}\n")
        about = f"{name}-{version}.dist-info"
        wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{about}/RECORD", "")
    return path


@pytest.fixture
def local(workspace):
    return Site(workspace, "local", None)


@pytest.mark.parametrize("backend", ["local", "slurm", "modal", "ssh"])
def test_a_command_runs_in_its_own_environment_and_folder(request, workspace, backend):
    site = site_for(request, workspace, backend)
    write_wheel(workspace)
    workspace.write("needs/base.txt", "--no-index\n--find-links ../wheels\n")
    workspace.write("needs/all.txt", "-r base.txt\ntiny  # ours\n")
    workspace.write(
        "sub/show.py", "import tiny, importlib.util as u\nprint(tiny.VERSION, u.find_spec('jax'), open('here').read())"
    )
    workspace.write("sub/here", "found")
    step = {"command": ["python", "show.py"], "requirements": "needs/all.txt", "cwd": "sub", "cache": True}
    (task,) = site.run({"steps": {"a": step}})["tasks"]
    assert workspace.launch("logs").stdout == "1.0 None found\n" and task["packages"] == {"tiny": "1.0"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("requirements.txt", "\ufeff# saved on Windows\r\n./wheels/{wheel}\r\n"),
        ("pyproject.toml", '[project]\nname = "mine"\nversion = "1"\ndependencies = ["tiny @ {url}"]\n'),
        (
            "script.py",
            '# /// script\n# requires-python = ">=3.10"\n# dependencies = ["tiny @ {url}"]\n# ///\nprint()\n',
        ),
    ],
)
def test_each_form_of_file(local, workspace, name, text):
    wheel = write_wheel(workspace)
    (workspace.path / name).write_bytes(text.format(wheel=wheel.name, url=wheel.as_uri()).encode())
    local.run({"requirements": name, "steps": {"a": {"command": PRINTS_VERSION}}})
    assert workspace.launch("logs").stdout == "1.0\n"


def test_an_environment_is_built_once_for_each_content_and_is_in_the_key(local, workspace):
    workspace.write(".gitignore", "wheels\n")
    for version in ("1.0", "2.0"):
        write_wheel(workspace, version=version)

    def run(version):
        step = {"command": PRINTS_VERSION, "requirements": [*OFFLINE, f"tiny=={version}"], "cache": True, "code": []}
        workspace.write("spec.yaml", json.dumps({"steps": {"a": step, "b": step | {"cache": False}}}))
        result = workspace.launch("run", "spec.yaml", "--json")
        assert workspace.launch("logs", "a").stdout == f"{version}\n"
        return result.stderr.count("Building the environment"), states(json.loads(result.stdout))["a"]

    assert [run("1.0"), run("2.0"), run("1.0")] == [(1, "succeeded"), (1, "succeeded"), (0, "cached")]
    workspace.launch("gc", workspace.json("ls")["runs"][1]["run"])
    assert len(list(workspace.path.glob(".launch/environments/*/bin"))) == 1


def test_the_rules_see_the_environments_packages(local, workspace):
    workspace.fake_gpus(T4)
    write_wheel(workspace, "torch", "2.9.0")
    own = {"command": ["python", "-V"], "requirements": [*OFFLINE, "torch"]}
    steps = {"own": own, "plain": {"command": ["python", "-V"]}, "other": own | {"command": [sys.executable, "-V"]}}
    workspace.write("spec.yaml", json.dumps({"steps": steps}))
    tasks = by_id(workspace.json("plan", "spec.yaml", "--gpu", "t4:0.5"))
    assert ["torch.memory_fraction" in tasks[name]["rewrites"] for name in ("own", "plain")] == [True, False]
    assert ["other-python" in str(tasks[name]["warnings"]) for name in ("own", "other")] == [False, True]


@pytest.mark.parametrize("backend", ["local", "ssh"])
def test_requirements_that_do_not_resolve_stop_a_run_before_its_first_step(request, workspace, backend):
    site, started = site_for(request, workspace, backend), workspace.path / "started"
    write_wheel(workspace)
    workspace.write("requirements.txt", "\n".join([*OFFLINE, "tiny==7"]))
    steps = {"first": shell(f"touch {started}"), "a": {"command": PRINTS_VERSION, "needs": ["first"]}}
    steps["a"]["requirements"] = "requirements.txt"
    error = site.run({"steps": steps}, status=2)["error"]
    assert re.search(r"steps\.a\.requirements: uv cannot build the environment: .*tiny==7", error), error
    assert "\n" not in error and not started.exists()
    if backend == "ssh":
        assert "tiny==7" in by_id(workspace.json("status"))["first"]["detail"]
        workspace.write("requirements.txt", "\n".join([*OFFLINE, "tiny"]))
        assert workspace.json("resume", "--code")["state"] == "succeeded"


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"requirements": "numpy"}, "steps.a.requirements: there is no file"),
        ({"requirements": ["-r none.txt"]}, "which `-r none.txt` names"),
        ({"requirements": "plain.py"}, "has no `# /// script` block"),
        ({"requirements": ["numpy"], "image": "python:3.12"}, "Remove one of the two"),
        ({"image": "none.sif"}, "steps.a.image: there is no file or folder 'none.sif'"),
        ({"image": "--privileged"}, "names no image"),
        ({"cwd": "none"}, "steps.a.cwd: there is no folder"),
        ({"command": None, "lane": "eval", "python": "python3"}, "steps.a.python: only a command takes this"),
    ],
)
def test_a_mistake_names_its_key(local, workspace, step, message):
    workspace.write("plain.py", "print()")
    step = {key: value for key, value in ({"command": ["true"]} | step).items() if value}
    error = local.run({"steps": {"a": step}}, status=2)["error"]
    assert message in error and "spec.yaml:1" in error


def test_cwd_may_be_the_output(local, workspace):
    document = local.run({"steps": {"a": shell("echo here > made", cwd="${output}")}})
    assert workspace.read_output(document, "a", "made") == "here"


_LINES = st.lists(
    st.from_regex(r"[a-z]{1,8}(\[[a-z]{1,3}\])?((==|>=)[0-9]\.[0-9])?( ; os_name == 'posix')?", fullmatch=True),
    max_size=6,
)


@given(
    _LINES,
    st.sampled_from(["\n", "\r\n", "\n\n", "  # why\n", "\n# -r old.txt\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_comments_and_the_way_of_saving_do_not_change_what_a_list_declares(tmp_path_factory, lines, between, encoding):
    path = tmp_path_factory.getbasetemp() / "listed.txt"
    path.write_bytes(between.join(lines).encode(encoding))
    from_file, from_spec = read_requirements(str(path), path.parent), read_requirements(tuple(lines), Path("/none"))
    assert from_file.texts == from_spec.texts == ["\n".join(lines)]
    assert from_file.lists == [path] and not (from_file.archives or from_file.projects or from_file.editable)
