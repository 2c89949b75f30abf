"""Ranges, zips and random draws in a spec, and Hydra's notation on the command line."""

import math
from pathlib import Path
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.base.errors import LaunchError
from launcher.spec.command_line import CommandDocument
from launcher.spec.document import Document
from launcher.spec.graph import build_job
from launcher.spec.steps import Flags
from launcher.spec.sweep_syntax import split_values, swept_values

SPEC = """\
vars: {a: 0, b: 0, c: 0}
steps:
  one: {command: [echo, "${vars.a}", "${vars.b}", "${vars.c}"]}
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def words(sweep="", *overrides, multirun=False):
    Path("s.yaml").write_text(SPEC + sweep)
    job = build_job(Document(Path("s.yaml"), overrides, multirun=multirun), Flags())
    return [" ".join(task.command[1:]) for task in job.tasks]


def command_job(*command, multirun=True):
    return build_job(CommandDocument(command, multirun=multirun), Flags())


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("range(3)", "0 1 2"),
        ("range(2, 5)", "2 3 4"),
        ("range(5,0,-2)", "5 3 1"),
        ("range(0,0.4,0.1)", "0.0 0.1 0.2 0.3"),
        ("choice(x,1e-3)", "x 1e-3"),
    ],
)
def test_a_call_stands_for_a_list(text, values):
    assert words(f"sweep:\n  vars.a: {text}") == [f"{value} 0 0" for value in values.split()]


@given(st.integers(-20, 20), st.integers(-20, 20), st.integers(-5, 5).filter(bool))
def test_a_range_of_whole_numbers_is_pythons(start, stop, step):
    if expected := list(map(str, range(start, stop, step))):
        assert swept_values(f"range({start},{stop},{step})") == expected
    else:
        with pytest.raises(ValueError, match="has no values"):
            swept_values(f"range({start},{stop},{step})")


VALUE = st.recursive(
    st.from_regex(r"[a-z0-9.]{1,3}(\\,x|'s)?|'[a-z,(\[\"]{0,3}'", fullmatch=True),
    lambda inner: st.builds(
        lambda form, items: form % ",".join(items),
        st.sampled_from(["[%s]", "{%s}", "f(%s)"]),
        st.lists(inner, max_size=3),
    ),
    max_leaves=6,
)


@given(st.lists(VALUE, min_size=1, max_size=4))
def test_joined_values_split_apart_again(values):
    assert split_values(",".join(values)) == values


@given(st.text("range(choi,)[]'\\\"1-.e ", max_size=14))
def test_any_text_is_a_sweep_or_one_value_or_a_plain_error(text):
    try:
        values = swept_values(text)
    except ValueError as error:
        assert str(error).endswith(".")
    else:
        assert values is None or all(values)


def test_a_zip_goes_side_by_side_and_combines_with_other_keys():
    sweep = "sweep: {zip: {vars.a: [1, 2], vars: {b: [x, y]}}, vars.c: range(2)}"
    assert words(sweep) == ["1 x 0", "1 x 1", "2 y 0", "2 y 1"]
    assert words(sweep, "vars.a=7", "vars.c=0") == ["7 x 0", "7 y 0"]
    assert words(sweep, "sweep.zip=null") == ["0 0 0", "0 0 1"]
    assert words(sweep, "vars.a=8,9", "vars.c=0", multirun=True) == ["8 x 0", "9 x 0", "8 y 0", "9 y 0"]


RANDOM = """
sweep:
  random: {points: 400, seed: 3, vars.a: "loguniform(1e-5,1e-1)", vars.b: "uniform(-1,3)", vars.c: "choice(x,y)"}
"""


def test_random_draws_have_their_distributions():
    a, b, c = zip(*map(str.split, words(RANDOM)), strict=True)
    exponents, b = [math.log10(float(each)) for each in a], list(map(float, b))
    assert (
        -5 <= min(exponents) < -4.9 and -1.1 < max(exponents) <= -1 and fmean(exponents) == pytest.approx(-3, abs=0.2)
    )
    assert -1 <= min(b) < -0.9 and 2.9 < max(b) <= 3 and fmean(b) == pytest.approx(1, abs=0.2)
    assert 160 < c.count("x") < 240 and set(c) == {"x", "y"}


def test_more_points_or_fewer_keys_change_no_other_draw():
    few, more = words(RANDOM, "sweep.random.points=5"), words(RANDOM, "sweep.random.points=9")
    assert len(more) == 9 and more[:5] == few != words(RANDOM, "sweep.random.points=5", "sweep.random.seed=4")
    pinned = words(RANDOM, "sweep.random.points=5", "vars.a=1")
    assert [each.split()[1:] for each in pinned] == [each.split()[1:] for each in few]


def test_commas_sweep_only_with_multirun():
    assert words("", "vars.a=1,2", "vars.b=range(2)") == ["1,2 range(2) 0"]
    assert words("", "vars.a=1,2", "vars.b=range(2)", multirun=True) == ["1 0 0", "1 1 0", "2 0 0", "2 1 0"]
    assert words("sweep: {vars.a: [5]}", "vars.a='x,y',p\\,q", "vars.b='1,2'", multirun=True) == [
        "x,y 1,2 0",
        "p,q 1,2 0",
    ]


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        (
            "sweep:\n  zip:\n    vars.a: [1, 2]\n    vars.b: [1]",
            "s.yaml:7: sweep.zip.vars.b: this has 1 values, and vars.a has 2",
        ),
        ("sweep:\n  zip: [1]", "s.yaml:5: sweep.zip: expected the keys to sweep"),
        (
            "sweep:\n  vars.a: [1]\n  zip: {vars.a: [2]}",
            "s.yaml:6: sweep.zip.vars.a: this key is also swept as sweep.vars.a",
        ),
        (
            "sweep:\n  zip: {vars.aa: [2]}",
            "s.yaml:5: sweep.zip.vars.aa: the spec has no variable 'aa'. Did you mean 'a'",
        ),
        ("sweep: {vars.a: range(1,5)}", "s.yaml:4: sweep.vars.a: inside {...}, put a call in quotes"),
        ("sweep:\n  vars.a: range(x)", "s.yaml:5: sweep.vars.a: expected a number and got 'x'"),
        ("sweep:\n  vars.a: range(1e12)", "more than the 100000 points"),
        ("sweep:\n  vars.a: uniform(0,1)", "s.yaml:5: sweep.vars.a: expected a list"),
        ("sweep:\n  random: {vars.a: 'uniform(0,1)'}", "s.yaml:5: sweep.random: say how many points"),
        ("sweep:\n  random: {points: 2}", "s.yaml:5: sweep.random: there is nothing to draw"),
        ("sweep:\n  random: {points: 0, vars.a: [1]}", "s.yaml:5: sweep.random.points: use from 1"),
        (
            "sweep:\n  random: {points: 2, vars.a: 'loguniform(0,1)'}",
            "sweep.random.vars.a: write loguniform(LOW,HIGH), with LOW below HIGH and above zero",
        ),
        ("sweep:\n  random: {points: 2, vars.a: 'normal(0,1)'}", 'sweep.random.vars.a: expected "uniform(0,1)"'),
    ],
)
def test_a_mistake_is_named_by_file_line_and_key(sweep, message):
    with pytest.raises(LaunchError) as error:
        words(sweep)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [("vars.a=1,,2", "empty value"), ("vars.a=interval(0,1)", "cannot be swept"), ("a=1,2", "Did you mean 'vars.a'")],
)
def test_a_mistake_in_a_swept_override_names_it(override, message):
    with pytest.raises(LaunchError) as error:
        words("", override, multirun=True)
    assert message in str(error.value) and repr(override) in str(error.value)


def test_swept_settings_merge_into_the_steps_own(tiny_folder):
    Path("s.yaml").write_text(f"""
        steps: {{data: {{lane: qad.dataset, with: {{model: "{tiny_folder}", samples: 3, tokens: 9}}}}}}
        sweep:
          steps.data.with.seed: [5]
          steps.data.with: [{{samples: 4}}, {{top_k: 7}}]
    """)
    tasks = build_job(Document(Path("s.yaml")), Flags(), to_run=False).tasks
    found = [[task.settings[name] for name in ("samples", "tokens", "top_k", "seed")] for task in tasks]
    assert found == [[4, 9, 64, 5], [3, 9, 7, 5]] and tasks[1].point["steps.data.with"] == {"top_k": 7}


def test_a_commands_words_sweep_and_are_otherwise_left_alone():
    same = ["x=${now:%H}", "list=[1,2]", "text='a,b'", "???", "\\${HOME}", "-c", "y=1,2"]
    job = command_job("run", "+model.depth=range(2)", "--tag='p,q',r", *same)
    assert [task.command for task in job.tasks] == [
        ("run", f"+model.depth={depth}", f"--tag={tag}", *same) for depth in (0, 1) for tag in ("p,q", "r")
    ]
    assert job.tasks[2].point == {"vars.model.depth": 1, "vars.tag": "p,q"} and job.warnings == ()
    assert [task.command for task in command_job("run", "lr=1,2", multirun=False).tasks] == [("run", "lr=1,2")]


def test_an_option_that_looks_swept_and_is_not_gets_a_warning():
    assert command_job("run", "--lr", "1,2").warnings == (
        "--lr 1,2 is passed on as one value. To sweep it, write --lr=1,2.",
    )
