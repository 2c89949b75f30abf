"""What a remote run's copy of the project holds, and where its tasks are pointed."""

import subprocess

import pytest

from launcher.base.errors import LaunchError
from launcher.spec.schema import Task
from launcher.store import snapshot
from launcher.store.home import Home
from launcher.store.records import RunRecord
from launcher.store.runs import Run


@pytest.fixture
def project(workspace, monkeypatch):
    workspace.write("project/.gitignore", "*.bin\nenv/\n")
    for name in ("src/code.py", "src/weights.bin", "env/bin/tool", "../beside/text"):
        workspace.write(f"project/{name}", "before")
    monkeypatch.chdir(workspace.path / "project")
    return workspace.path / "project"


def taken(project, *command, inputs=(), shares_files=True, notify=pytest.fail):
    run, task = (
        Run.reserve(Home(project / "state")),
        Task(id="a", step="a", command=command, files=tuple(str(project / name) for name in inputs)),
    )
    made = snapshot.take_snapshot(run, [task], shares_files=shares_files, notify=notify)
    run.publish(
        RunRecord(name="", spec="", directory=str(project), backend="", created=0, tasks=(task,), snapshot=made)
    )
    return run


def listing(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir())
    return sorted(str(path) for path in paths if ".git" not in path.parts)


@pytest.mark.parametrize("is_repository", [False, True])
def test_ignored_files_and_the_state_stay_out_and_a_nested_repository_comes_along(workspace, project, is_repository):
    workspace.write("project/vendor/lib.py", "")
    for folder in ["vendor", "."][: 1 + is_repository]:
        subprocess.run(["git", "init", "-q", folder], check=True)
    assert listing(taken(project, "true").directory) == [".gitignore", "src/code.py", "vendor/lib.py"]


def test_an_input_folder_keeps_its_code_frozen_and_its_ignored_data_in_reach(project):
    run = taken(project, "true", inputs=["src"])
    for name in ("code.py", "weights.bin"):
        (project / "src" / name).write_text("after")
    assert [(run.directory / "src" / name).read_text() for name in ("code.py", "weights.bin")] == ["before", "after"]
    assert run.placed_task("a").files == (str(run.directory / "src"),)


@pytest.mark.parametrize("shares_files", [False, True])
def test_nothing_is_written_through_a_link_that_leaves_the_project(project, shares_files):
    (project / "link").symlink_to("../beside")
    taken(project, "true", inputs=["link", "link/text"], shares_files=shares_files)
    assert listing(project.parent / "beside") == ["text"] and not (project / "link/text").is_symlink()


def test_words_lead_to_the_copy_or_else_to_the_original(project):
    words = ("env/bin/tool", str(project / "src/code.py"), "src/code.py", "../beside/text", "x/" * 3000)
    run = taken(project, *words)
    expected = (
        str(project / words[0]),
        str(run.directory / "src/code.py"),
        words[2],
        str(project / words[3]),
        words[4],
    )
    assert run.placed_task("a").command == expected
    uploaded = taken(project, "cat", words[3], inputs=[words[3]], shares_files=False).placed_task("a").command[1]
    assert uploaded.startswith(str(project / "state/inputs/"))


def test_the_projects_own_import_path_leads_to_the_copy(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(project / "src"))
    run = taken(project, "python3", "a.py")
    assert run.python_path(f"/other:{project}/src").split(":") == [
        "/other",
        str(run.directory / "src"),
        str(run.folder / "packages"),
    ]


def test_too_much_code_is_refused_with_the_largest_file(project, monkeypatch):
    monkeypatch.setattr(snapshot, "MOST_MIB", 1)
    (project / "large").write_bytes(bytes(3 * 2**20))
    with pytest.raises(LaunchError, match=r"largest file is .*/large\. Put data in \.gitignore"):
        taken(project, "true")


@pytest.mark.parametrize("marker", [".venv/pyvenv.cfg", "env/pyvenv.cfg", "src/env/envs/default/conda-meta/history"])
def test_an_environment_is_linked_where_files_are_shared_and_warned_of_elsewhere(workspace, project, marker):
    workspace.write(f"project/{marker}", "")
    name = marker.removesuffix("/pyvenv.cfg").removesuffix("/conda-meta/history")
    workspace.write("project/run.sh", "#!/usr/bin/env bash\nbash src/inner.sh\n")
    workspace.write("project/src/inner.sh", f'# Set up\n. "$ROOT/{name}/bin/activate"\n')
    assert (taken(project, "true").directory / name).resolve() == project / name
    said = []
    assert not (taken(project, "./run.sh", shares_files=False, notify=said.append).directory / name).exists()
    assert len(said) == 1 and f"uses the environment {name}," in said[0]
    workspace.write("project/src/inner.sh", f"# source {name}/bin/activate\nenv A=1 python train.py\n")
    taken(project, "./run.sh", shares_files=False)


@pytest.mark.parametrize("line", ["source src/keys.bin", 'true && . "$(dirname "$0")/keys.bin"; true'])
def test_an_ignored_file_that_is_sourced_is_linked_or_warned_of(workspace, project, line):
    workspace.write("project/src/keys.bin", "A=1")
    workspace.write("project/src/job.sh", line)
    assert (taken(project, "bash", "src/job.sh").directory / "src/keys.bin").read_text() == "A=1"
    said = []
    taken(project, "bash", "src/job.sh", shares_files=False, notify=said.append)
    assert len(said) == 1 and "sources src/keys.bin" in said[0]
    taken(project, "bash", "src/job.sh", inputs=["src/keys.bin"], shares_files=False)


def git(folder, *arguments):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.org", "-c", "protocol.file.allow=always"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True)


@pytest.mark.parametrize("shares_files", [False, True])
@pytest.mark.parametrize("state", ["clean", "dirty", "detached", "shallow", "work tree", "submodule", "split index"])
def test_git_in_the_copy_says_what_it_said_at_submit(workspace, project, monkeypatch, state, shares_files):
    (project / "link").symlink_to("../beside")
    workspace.write("project/env/pyvenv.cfg", "")
    for folder in (project.parent / "beside", project):
        git(folder, "init", "-q")
        git(folder, "add", ".")
        git(folder, "commit", "-qm", "first")
    git(project, "tag", "-am", "one", "v1")
    if state == "submodule":
        git(project, "submodule", "add", "-q", "../beside", "library")
    workspace.write("project/src/code.py", "second")
    git(project, "commit", "-qam", "second")
    if state in ("shallow", "work tree"):
        making = ["clone", "-q", "--depth=1", project.as_uri()] if state == "shallow" else ["worktree", "add", "-q"]
        git(project, *making, "../other")
        monkeypatch.chdir(project := project.parent / "other")
    if state == "detached":
        git(project, "checkout", "-q", "--detach", "v1")
    if state == "split index":
        git(project, "update-index", "--split-index")
    if state != "clean":
        for name in ("src/code.py", "staged", "untracked", *["library/text"] * (state == "submodule")):
            (project / name).write_text("edited")
        git(project, "add", "staged")
        (project / ".gitignore").write_text("*.bin\nenv/\nstate/\n")
    questions = ("rev-parse HEAD", "describe --always --dirty", "diff", "diff HEAD", "status -s", "log --oneline")
    before = [git(project, *question.split()) for question in (*questions, "branch --show-current")]
    copy = taken(project, "true", shares_files=shares_files).directory
    git(project, "commit", "-qa", "--amend", "-m", "later")
    git(project, "reflog", "expire", "--expire=now", "--all")
    git(project, "gc", "-q", "--prune=now")
    assert [git(copy, *question.split()) for question in (*questions, "branch --show-current")] == before
