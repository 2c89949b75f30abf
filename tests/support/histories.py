"""Random histories of edits, runs, kills, damage and `gc`, in which no result may be wrong without a warning."""

import json
import os
import shutil
import signal
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from faults import KILLS, by_role, processes, strike
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from workspaces import Workspace, by_id, wait_until

# A step reads the project twice, and can be held between the two. It keeps the first reading as a checkpoint.
JOB = """
    import json, os, runpy, sys, time
    step, word, *inputs = sys.argv[1:]
    output, gate = os.environ["LAUNCH_OUTPUT"], os.path.join(os.environ["GATES"], step)

    def save(name, value):
        with open(f"{output}/half", "w") as file:
            json.dump(value, file)
        os.replace(f"{output}/half", f"{output}/{name}")

    def reading(module):
        found = {"module": module, "config": open("conf/job.yaml").read(), "word": word}
        found["from"] = [json.load(open(f"{folder}/result"))["nonce"] for folder in inputs]
        return found | {"input": open("data.txt").read()} if step == "a" else found

    import library
    if not os.path.exists(f"{output}/checkpoint"):
        save("checkpoint", reading(library.VALUE))
    if os.path.exists(gate):
        with open(f"{gate}.reached", "w") as file:
            print(os.getpid(), file=file)
    while os.path.exists(gate):
        time.sleep(0.01)
    readings = [json.load(open(f"{output}/checkpoint")), reading(runpy.run_path("library.py")["VALUE"])]
    save("result", result := {"nonce": time.time_ns(), "readings": readings})
    save("metrics.json", result)
"""
SPEC = """
    vars: {word: "0"}
    resources: {grace: 1s}
    steps:
      a: {command: [python, -BS, job.py, a, "${vars.word}"], inputs: [data.txt], cache: true}
      b: {command: [python, -BS, job.py, b, same, "${output:a}"]}
      c: {command: [python, -BS, job.py, c, same, "${output:b}"], cache: true}
      d: {command: [python, -BS, job.py, d, same], needs: [a], cache: true}
      e: {command: [python, -BS, job.py, e, same, "${output:d}"], cache: true}
"""
READS = {"a": "", "b": "a", "c": "b", "d": "", "e": "d"}
NEEDS = READS | {"d": "a"}
FILES = {"module": "library.py", "config": "conf/job.yaml", "input": "data.txt"}

STEP = st.sampled_from(list(READS))
# Counted back from the latest.
RUN = st.sampled_from([0, 0, 1, 2])
EDIT = st.sampled_from([*FILES, "word"])
DAMAGE = st.sampled_from(["change", "truncate", "delete", "add", "delete all"])
MEANWHILE = st.one_of(st.tuples(st.just("edit"), EDIT), st.tuples(st.just("damage"), STEP, DAMAGE), st.just(("gc",)))
ENDING = st.sampled_from(["go on", "cancel", *KILLS])

# What the histories came to, so that a test can tell that they were not trivial.
SEEN = Counter()


def from_scratch(step, word, files):
    """What a step reads if nothing disturbs it."""
    found = {"module": files["module"], "config": files["config"], "word": word if step == "a" else "same"}
    return found | {"input": files["input"]} if step == "a" else found


def is_whole(task):
    """Whether the output on disk is the result that is reported."""
    folder = Path(task["output"])
    with suppress(OSError, ValueError):
        # Files may be added to an output that is not cached.
        is_added_to = (folder / "added").exists() and folder.parent.name == "v1"
        return json.loads((folder / "result").read_text()) == task["metrics"] and not is_added_to
    return False


@dataclass
class Submitted:
    id: str
    word: str
    # Each state that the project's files were in while it last ran.
    files: list
    # As last reported.
    tasks: dict


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.top = Path(tempfile.mkdtemp()).resolve()
        self.workspace, self.gates = Workspace(self.top / "project"), self.top / "gates"
        self.gates.mkdir()
        self.workspace.env["GATES"] = str(self.gates)
        self.workspace.write("job.py", JOB)
        self.workspace.write("spec.yaml", SPEC)
        self.values, self.runs, self.under_way = dict.fromkeys([*FILES, "word"], "1"), [], None
        for what in list(self.values):
            self.change(what)
        # Whether nothing has happened since an undisturbed `run`.
        self.is_settled = False

    def teardown(self):
        strike(processes(self.workspace), signal.SIGKILL)
        shutil.rmtree(self.top, ignore_errors=True)

    @initialize(step=STEP, meanwhile=st.lists(MEANWHILE, max_size=2), ending=ENDING)
    def begin(self, step, meanwhile, ending):
        self.disturbed("run", 0, step, meanwhile, ending)

    @rule(what=EDIT, then=st.sampled_from(["run", "resume"]))
    def edit(self, what, then):
        self.change(what)
        self.run() if then == "run" else self.resume(0)

    @rule()
    def run(self):
        document = self.workspace.json("run", "spec.yaml", f"vars.word={self.values['word']}")
        tasks = self._check(self.add(document["run"]), document)
        assert not any(task["warnings"] for task in tasks.values()), tasks
        assert not self.is_settled or {tasks[step]["state"] for step in "ade"} == {"cached"}, tasks
        self.is_settled = True

    @rule(back=RUN)
    def resume(self, back):
        run = self._pick(back)
        run.files = [dict(self.values)]
        assert all(map(is_whole, self._check(run, self.workspace.json("resume", run.id)).values()))
        self.is_settled = False

    @rule(
        verb=st.sampled_from(["run", "resume"]),
        back=RUN,
        step=STEP,
        meanwhile=st.lists(MEANWHILE, max_size=2),
        ending=ENDING,
    )
    def disturbed(self, verb, back, step, meanwhile, ending):
        """Holds the run in the middle of a step, unless that is done already, and disturbs it there."""
        gate, reached = self.gates / step, self.gates / f"{step}.reached"
        gate.touch()
        words = (
            ["run", "spec.yaml", f"vars.word={self.values['word']}"] if verb == "run" else [verb, self._pick(back).id]
        )
        submitter = self.workspace.start(*words)
        wait_until(lambda: submitter.poll() is not None or (reached.exists() and reached.read_text()))
        run = self.add(max(self._folder().iterdir()).name) if verb == "run" else self._pick(back)
        run.files, self.is_settled = [dict(self.values)], False
        if submitter.poll() is None:
            self.under_way = run
            for name, *arguments in meanwhile:
                SEEN[f"{name} in a task"] += 1
                {"edit": self.change, "damage": lambda *how: self._damage(run, *how), "gc": self._gc}[name](*arguments)
            self._end(ending, run, submitter, int(reached.read_text()))
        gate.unlink()
        errors = submitter.communicate(timeout=120)[1]
        assert "\nTraceback" not in f"\n{errors}", errors
        wait_until(lambda: not {"supervisor", "worker"} & by_role(self.workspace, submitter).keys())
        reached.unlink(missing_ok=True)
        self.under_way = None
        self._status(run)

    @rule(back=RUN, step=STEP, how=DAMAGE)
    def damage(self, back, step, how):
        run = self._pick(back)
        self._damage(run, step, how)
        task = self._status(run)[step]
        if task["output"] and not is_whole(task):
            self.workspace.launch("fetch", run.id, step, status=2)

    @rule(
        back=RUN, step=STEP, name=st.sampled_from(["status", "seal", "run.json", "code.json"]), share=st.integers(0, 9)
    )
    def cut_and_resume(self, back, step, name, share):
        run = self._pick(back)
        paths = {"status": f"tasks/{step}/status.json", "seal": f"{run.tasks[step]['output']}.seal"}
        if (path := self._folder(run.id) / paths.get(name, name)).exists():
            path.write_bytes(path.read_bytes()[: path.stat().st_size * share // 10])
            SEEN["cut record"] += 1
        self.resume(back)

    @rule(removes_oldest=st.booleans())
    def gc(self, removes_oldest):
        self._gc(*([self.runs.pop(0).id] if removes_oldest and self.runs[1:] else []))
        self._status(self.runs[0])
        self.is_settled &= not removes_oldest

    def _folder(self, run_id=""):
        return self.workspace.path / ".launch/runs" / run_id

    def _pick(self, back):
        return self.runs[-1 - back % len(self.runs)]

    def add(self, run_id):
        self.runs.append(Submitted(run_id, self.values["word"], [dict(self.values)], {}))
        return self.runs[-1]

    def change(self, what):
        """There are two values, so that an edit is often undone. Neither changes a file's size."""
        value = self.values[what] = "1" if self.values[what] == "0" else "0"
        if what in FILES:
            # As an editor does, so that no step reads half a file.
            text = f"VALUE = '{value}'" if what == "module" else value
            (path := self.workspace.path / FILES[what]).parent.mkdir(exist_ok=True)
            (self.top / "draft").write_text(text)
            (self.top / "draft").replace(path)
        if self.under_way:
            self.under_way.files.append(dict(self.values))
        self.is_settled = False

    def _end(self, ending, run, submitter, child):
        SEEN[ending if ending in ("go on", "cancel") else "kill"] += 1
        if ending == "cancel":
            self.workspace.launch("cancel", run.id)
        elif ending != "go on":
            roles = by_role(self.workspace, submitter) | {"child": [psutil.Process(child)]}
            strike([process for role in KILLS[ending] for process in roles.get(role, ())], signal.SIGKILL)

    def _damage(self, run, step, how):
        status = self._folder(run.id) / f"tasks/{step}/status.json"
        output = status.exists() and json.loads(status.read_text())["output"]
        if not output or not (path := self.workspace.path / ".launch" / output / "result").exists():
            return
        SEEN["damage"] += 1
        self.is_settled = False
        path.chmod(0o644)
        if how == "change":
            before = path.stat()
            path.write_text(path.read_text().replace('"module": "', '"module":"7'))
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        elif how == "truncate":
            os.truncate(path, path.stat().st_size // 2)
        elif how == "add":
            path.with_name("added").write_text("added")
        else:
            path.unlink() if how == "delete" else shutil.rmtree(path.parent)

    def _gc(self, *names):
        # A run under way may replace its outputs at any time.
        tasks = [task for run in self.runs if run is not self.under_way for task in run.tasks.values()]
        whole = [Path(task["output"]) for task in tasks if task["output"] and is_whole(task)]
        SEEN["removed by gc"] += len(self.workspace.json("gc", *names)["removed"])
        assert all(folder.is_dir() for folder in whole)

    def _status(self, run):
        return self._check(run, self.workspace.json("status", run.id))

    def _check(self, run, document):
        tasks = run.tasks = by_id(document)
        for step, task in tasks.items():
            if task["state"] not in ("succeeded", "cached"):
                continue
            SEEN["result with a warning" if task["warnings"] else f"right and {task['state']}"] += 1
            if task["warnings"]:
                continue
            report = json.dumps(
                {name: (each["state"], each["metrics"], each["warnings"]) for name, each in tasks.items()}
            )
            assert is_whole(task), f"{step} is damaged: {report}"
            earlier = [tasks[need]["metrics"].get("nonce") for need in NEEDS[step]]
            # A nonce is the time at which its output was made.
            assert all(nonce and nonce < task["metrics"]["nonce"] for nonce in earlier), f"{step} is too old: {report}"
            read = {"from": earlier if READS[step] else []}
            right = [[from_scratch(step, run.word, files) | read] * 2 for files in run.files]
            assert task["metrics"]["readings"] in right, f"{step} should have read one of {right}: {report}"
        return tasks


def explore(number, *, histories, steps, shrink=False):
    """Raises at the first wrong result, with the history that led to it. Returns counts of what happened."""
    SEEN.clear()
    phases = [Phase.generate, Phase.shrink] if shrink else [Phase.generate]
    chosen = settings(
        max_examples=histories,
        stateful_step_count=steps,
        phases=phases,
        deadline=None,
        database=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(number)(lambda: History()), settings=chosen)
    return Counter(SEEN)
