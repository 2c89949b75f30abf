"""A real job's view of the user's environment and repository."""

import subprocess
import venv

from sites import shell
from workspaces import by_id

SCRIPT = """
    source .venv/bin/activate
    python -c 'import sys, mine; print(sys.prefix, mine.VERSION)'
    git rev-parse HEAD; git describe --dirty; git diff
    git commit -qam job; git tag job; git checkout -qb job; git reset -q --hard v1; git gc -q --prune=now
    cd "$LAUNCH_OUTPUT"; git tag output 2>/dev/null || echo no repository
"""


def test_a_job_has_the_sourced_environment_and_a_repository_of_its_own(slurm, workspace):
    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=workspace.path, text=True)

    def repository():
        return {path: path.read_bytes() for path in (workspace.path / ".git").rglob("*") if path.is_file()}

    venv.create(environment := workspace.path / ".venv", symlinks=True)
    # What an editable install leaves.
    (next(environment.glob("lib/*/site-packages")) / "mine.pth").write_text(str(workspace.path / "src"))
    for name, text in {".gitignore": ".venv/\n", "job.sh": SCRIPT, "src/mine.py": "VERSION = 'committed'\n"}.items():
        workspace.write(name, text)
    for line in ("init -q", "config user.name a", "config user.email a@example.org", "add job.sh src .gitignore"):
        git(*line.split())
    git("commit", "-qm", "first")
    git("tag", "-am", "one", "v1")
    workspace.write("src/mine.py", "VERSION = 'submitted'\n")
    expected = f"{environment} submitted\n{git('rev-parse', 'HEAD')}v1-dirty\n{git('diff')}no repository\n"
    # As in a git hook.
    workspace.env["GIT_DIR"] = str(workspace.path / ".git")
    wait = shell(f"until [ -e {workspace.path}/go ]; do sleep 0.1; done")
    slurm.run({"steps": {"wait": wait, "job": {"command": ["bash", "job.sh"], "needs": ["wait"]}}}, "--detach")
    workspace.write("src/mine.py", "VERSION = 'later'\n")
    git("commit", "-qam", "later")
    before = repository()
    workspace.write("go", "")
    assert by_id(workspace.finished())["job"]["state"] == "succeeded"
    assert workspace.launch("logs", "job").stdout == expected
    assert repository() == before and "later" in (workspace.path / "src/mine.py").read_text()
    workspace.launch("gc", workspace.json("status")["run"])
    assert (environment / "pyvenv.cfg").exists() and repository() == before
