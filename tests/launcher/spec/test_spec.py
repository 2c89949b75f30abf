"""From spec files to the task graph."""

import itertools
import json
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st
from workspaces import CONFIGS

from launcher.base.errors import LaunchError
from launcher.hardware.target import GpuRequest
from launcher.spec.document import Document
from launcher.spec.graph import build_job
from launcher.spec.schema import Parallel
from launcher.spec.steps import Flags

ECHO = "steps: {a: {command: [echo]}}\n"
PINNED_MODEL = "vars.model=owner/model@" + "0" * 40


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(path, *overrides, **flags):
    return {task.id: task for task in build_job(Document(path, overrides), Flags(**flags)).tasks}


@pytest.fixture
def tasks(tmp_path):
    def build(text, *overrides, **flags):
        (tmp_path / "spec.yaml").write_text(textwrap.dedent(text))
        return load((tmp_path / "spec.yaml").relative_to(tmp_path), *overrides, **flags)

    return build


def test_extends_then_overrides_then_step_options(tasks, workspace):
    workspace.write("bases/root.yaml", "env: {A: root, B: root, C: root, GONE: x}\nresources: {cpus: 2, time: 1:30:00}")
    workspace.write("bases/base.yaml", "extends: root.yaml\nvars: {x: 1}\nsteps: {old: {command: [old]}}")
    spec = """
        extends: bases/base.yaml
        env: {B: spec, C: spec}
        steps:
          old: null
          a: {command: [echo, "${vars.x}", word], env: {D: off, GONE: null}, resources: {cpus: 1}}
    """
    (task,) = tasks(spec, "vars.x=3.10", "env.C=a: b # c", "steps.a.command.2=007").values()
    assert task.command == ("echo", "3.10", "007")
    assert task.options.env == {"A": "root", "B": "spec", "C": "a: b # c", "D": "off"}
    assert (task.options.resources.cpus, task.options.resources.time.seconds) == (1, 5400)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_spec_saved_on_windows(tmp_path, encoding):
    (tmp_path / "spec.yaml").write_bytes("steps:\r\n  a:\r\n    command: [echo, é]\r\n".encode(encoding))
    assert load(tmp_path / "spec.yaml")["a"].command == ("echo", "é")


def test_outputs_and_needs_make_edges_and_order(tasks):
    graph = tasks("""
        vars: {first: "${output:a}/file"}
        steps:
          c: {command: [echo], needs: [b]}
          b: {command: [cat, "${vars.first}"]}
          a: {command: [echo]}
    """)
    assert list(graph) == ["a", "b", "c"]
    assert (graph["b"].needs, graph["b"].inputs) == (("a",), {"a": "a"})
    assert (graph["c"].needs, graph["c"].inputs) == (("b",), {})


def test_shards_feed_a_merge_that_takes_no_gpu(tasks):
    graph = tasks("resources: {gpu: t4}\nsteps: {a: {command: [x], shards: 2}, b: {command: [y, '${output:a}']}}")
    assert list(graph) == ["a.shard-0", "a.shard-1", "a", "b"]
    assert graph["a"].merges == ("a.shard-0", "a.shard-1")
    assert [task.options.resources.gpu.count for task in graph.values()] == [1, 1, 0, 1]


def test_a_sweep_over_a_training_setting_calibrates_once():
    steps = [task.step for task in load(CONFIGS / "sweep.yaml", PINNED_MODEL).values()]
    assert [steps.count(step) for step in ("calibrate", "quantize", "dataset", "train", "eval_qad")] == [1, 1, 1, 3, 3]


def test_the_designs_example_is_a_valid_spec(tasks):
    spec = """
        name: example
        vars: {model: replaced, samples: 32}
        resources: {gpu: "t4:2", parallel: tensor, cpus: 4, memory: 32G, time: 2h, nodes: 1, cpu_fallback: false}
        env: {XLA_FLAGS: --xla_gpu_autotune_level=2}
        steps:
          calibrate:
            lane: yaqa.calibrate
            with: {model: "${vars.model}", samples: "${vars.samples}"}
            shards: 4
          mine:
            command: [python, train.py, --from, "${output:calibrate}"]
            retry: {preempted: 5, failed: 0}
        sweep:
          vars.samples: [32, 128]
    """
    graph = tasks(spec, PINNED_MODEL)
    assert len(graph) == 12
    assert graph["mine.1"].point == {"vars.samples": 128}
    assert graph["mine.1"].inputs == {"calibrate": "calibrate.1"}


@given(st.lists(st.tuples(st.sets(st.sampled_from("xyz")), st.sets(st.integers(0, 3))), min_size=1, max_size=4))
def test_a_step_runs_once_for_each_combination_that_it_depends_on(tmp_path_factory, uses):
    axes = {"x": [1, 2], "y": [3, 4, 5], "z": [6]}
    steps, depends = {}, []
    for index, (variables, earlier) in enumerate(uses):
        earlier = [other for other in earlier if other < index]
        words = [f"${{vars.{name}}}" for name in sorted(variables)] + [f"${{output:s{other}}}" for other in earlier]
        steps[f"s{index}"] = {"command": ["echo", *words]}
        depends.append(variables.union(*(depends[other] for other in earlier)) | {"z"})
    path = tmp_path_factory.mktemp("spec") / "spec.yaml"
    path.write_text(json.dumps({"vars": dict.fromkeys(axes, 0), "steps": steps, "sweep": {"vars": axes}}))
    graph = load(path)
    for index, names in enumerate(map(sorted, depends)):
        points = [task.point for task in graph.values() if task.step == f"s{index}"]
        combinations = itertools.product(*(axes[name] for name in names))
        assert points == [
            {f"vars.{name}": value for name, value in zip(names, each, strict=True)} for each in combinations
        ]
    for task in graph.values():
        assert all(graph[need].point.items() <= task.point.items() for need in task.needs)


scalars = st.integers(0, 9)
layers = st.dictionaries(st.sampled_from("ABC"), scalars)


@given(layers, layers, layers, layers)
def test_the_later_layer_wins(tmp_path_factory, base, spec, override, step):
    folder = tmp_path_factory.mktemp("layers")
    (folder / "base.yaml").write_text(json.dumps({"env": base}))
    (folder / "spec.yaml").write_text(
        json.dumps({"extends": "base.yaml", "env": spec, "steps": {"a": {"command": ["x"], "env": step}}})
    )
    task = load(folder / "spec.yaml", *(f"env.{name}={value}" for name, value in override.items()))["a"]
    assert task.options.env == {name: str(value) for name, value in (base | spec | override | step).items()}


SWEPT = "vars: {x: 0}\nsweep: {vars.x: [1, 2]}\nsteps: {a: {command: [echo, '${vars.x}']}}"


def test_overrides_of_a_sweep(tasks):
    assert [task.command[1] for task in tasks(SWEPT, "vars.x=7").values()] == ["7"]
    swept = tasks(SWEPT, "sweep.vars.x=[1e-3, 3.10, true]").values()
    assert [(task.command[1], task.point["vars.x"]) for task in swept] == [
        ("1e-3", 0.001),
        ("3.10", "3.10"),
        ("true", True),
    ]


def test_a_swept_mapping_leaves_nothing_for_the_next_point(tasks):
    graph = tasks(ECHO + "sweep: {env: [{A: 1}, {B: 2}]}")
    assert [task.options.env for task in graph.values()] == [{"A": "1"}, {"B": "2"}]


def test_flags_beat_the_spec_except_where_a_step_turns_the_gpu_down(tasks):
    spec = (
        "steps: {a: {command: [x]}, b: {command: [x], resources: {gpu: l4}}, c: {command: [x], resources: {gpu: none}}}"
    )
    graph = tasks(spec, gpu=GpuRequest("t4", 2), parallel=Parallel.TENSOR)
    found = [(str(task.options.resources.gpu), task.options.resources.parallel) for task in graph.values()]
    assert found == [("t4:2", "tensor"), ("t4:2", "tensor"), ("none", "replicated")]


def test_rewrites_may_be_dotted_or_nested(tasks):
    (task,) = tasks(ECHO + "rewrites: {lalamo.attention: xla}", "rewrites.lalamo.activation_dtype=float32").values()
    assert (task.options.rewrites.lalamo.attention, task.options.rewrites.lalamo.activation_dtype) == ("xla", "float32")


def lane(name, settings, more=""):
    return f"steps:\n  a:\n    lane: {name}\n    with: {{model: owner/m@{'0' * 40}, {settings}}}\n    {more}"


@pytest.mark.parametrize(
    ("spec", "overrides", "parts"),
    [
        (ECHO + "resorces: {}", [], ["spec.yaml:2", "resorces", "'resources'"]),
        (ECHO + "resources:\n  gpus: t4", [], ["spec.yaml:3", "resources.gpus", "'gpu'"]),
        (ECHO + "resources: {parallel: tenser}", [], ["resources.parallel", "'tensor'"]),
        (ECHO + "resources: {cpus: 0}", [], ["resources.cpus", "1 or more"]),
        (ECHO + "resources: t4", [], ["resources", "pairs"]),
        (ECHO + "env: {CUDA_VISIBLE_DEVICES: 1}", [], ["env.CUDA_VISIBLE_DEVICES", "in the shell"]),
        (ECHO + "rewrites: {lalamo.atention: xla}", [], ["spec.yaml:2", "'attention'"]),
        (ECHO + "extends: missing.yaml", [], ["spec.yaml:2", "missing.yaml"]),
        (ECHO + "extends: spec.yaml", [], ["leads back"]),
        (ECHO + ECHO, [], ["spec.yaml:2", "set twice"]),
        (ECHO + "sweep: {vars.x: 3}", [], ["sweep.vars.x", "list"]),
        (ECHO + "vars: {rate: 1}\nsweep: {vars.rat: [1]}", [], ["spec.yaml:3", "'rate'"]),
        (ECHO + "vars: {rate: 1}\nsweep: {rate: [1]}", [], ["'vars.rate'"]),
        (ECHO + "vars: {rate: 1}", ["vars.rat=2"], ["override 'vars.rat=2'", "'rate'"]),
        (ECHO + "vars: {rate: 1}", ["rate=2"], ["'vars.rate'"]),
        (ECHO, ["steps.aa.shards=2"], ["no step 'aa'", "'a'"]),
        (ECHO, ["steps.a.command.7=x"], ["steps.a.command.7", "index"]),
        (ECHO, ["resources.tme=1h"], ["override 'resources.tme=1h'", "'time'"]),
        (ECHO, ["justaword"], ["key=value"]),
        (ECHO, ["env.A=${"], ["env.A", "cannot read"]),
        ("", [], ["spec.yaml", "steps"]),
        ("name: x", [], ["no steps"]),
        ("steps: [a]", [], ["steps", "pairs"]),
        ("steps:\n\ta: 1", [], ["spec.yaml:2", "tabs"]),
        ("steps: {a: {command: [cat, ${output:b}]}}", [], ["in quotes"]),
        ("steps: {a: {comand: [x]}}", [], ["steps.a.comand", "'command'"]),
        ("steps: {a: {command: echo hi}}", [], ["steps.a.command", "list"]),
        ("steps: {a: {command: [x], lane: eval}}", [], ["exactly one"]),
        ("steps: {a: {command: [x], with: {b: 1}}}", [], ["steps.a.with", "only a lane"]),
        ("steps: {a: {command: [x], resources: 3}}", [], ["steps.a.resources", "pairs"]),
        ("steps: {../a: {command: [x]}}", [], ["Rename"]),
        ("steps: {a: {command: ['${HOME}']}}", [], ["steps.a.command.0", "$NAME"]),
        ("steps: {a: {command: ['${X:-y}']}}", [], ["steps.a.command.0", "$NAME"]),
        ("vars: {rate: 1}\nsteps: {a: {command: ['${vars.rat}']}}", [], ["spec.yaml:2", "'vars.rate'"]),
        ("vars:\n  x: ???\nsteps: {a: {command: ['${vars.x}']}}", [], ["vars.x=VALUE"]),
        ("steps: {first: {command: [x]}, b: {command: ['${output:frist}']}}", [], ["steps.b.command", "'first'"]),
        ("steps: {first: {command: [x]}, b: {command: [x], needs: [frist]}}", [], ["steps.b.needs", "'first'"]),
        ("steps: {a: {command: [x], needs: [b]}, b: {command: ['${output:a}']}}", [], ["wait for each other"]),
        ("steps: {a: {lane: quantise}}", [], ["steps.a.lane", "'quantize'"]),
        ("steps: {a: {lane: quantize}}", [], ["steps.a.with.model", "required"]),
        ("steps: {a: {lane: model.import, with: {model: nowhere}}}", [], ["steps.a.with.model", "neither a folder"]),
        (lane("quantize", "bit: 4"), [], ["spec.yaml:4", "steps.a.with.bit", "'bits'"]),
        (lane("quantize", "group_size: 33"), [], ["steps.a.with.group_size", "Choose from: 32, 64, 128."]),
        (lane("quantize", "method: yaqa"), [], ["steps.a.with.method", "needs a sketch"]),
        (lane("quantize", "sketch: nowhere"), [], ["steps.a.with.sketch", "no file or folder"]),
        (lane("quantize", "bits: 4", "shards: 2"), [], ["steps.a.shards", "cannot be sharded"]),
        (lane("yaqa.calibrate", "data: nowhere.txt"), [], ["steps.a.with.data", "no file 'nowhere.txt'"]),
        (
            lane("yaqa.calibrate", "samples: '${vars.n}'") + "\nvars: {n: 1}",
            ["vars.n=0"],
            ["override 'vars.n=0'", "1 or more"],
        ),
    ],
)
def test_errors_name_the_place_and_the_fix(tasks, spec, overrides, parts):
    with pytest.raises(LaunchError) as caught:
        tasks(spec, *overrides)
    assert caught.value.exit_status == 2
    assert [part for part in parts if part not in str(caught.value)] == [], str(caught.value)


def test_evaluating_on_a_copy_of_the_training_file_is_refused_before_the_run(workspace):
    for name in ("a.txt", "b.txt"):
        workspace.write(name, "the same words " * 300)
    with pytest.raises(LaunchError, match=r"vars\.eval_data.*is the training text"):
        load(CONFIGS / "qad.yaml", PINNED_MODEL, "vars.data=a.txt", "vars.eval_data=b.txt")
