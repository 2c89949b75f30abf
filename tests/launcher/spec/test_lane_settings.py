"""The settings of a user's own lane, from the YAML text through the run's record to the child."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, make_dataclass
from datetime import date
from enum import Enum
from pathlib import Path
from typing import Any, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from workspaces import by_id

from launcher.base import yaml_text
from launcher.base.errors import BadValue
from launcher.base.typed import structure_settings, unstructure
from launcher.child.settings import restore_settings


class Level(Enum):
    LOW = 1
    HIGH = "high"


@dataclass(frozen=True)
class Inner:
    size: int | str
    level: Level = Level.LOW
    limit: float = math.inf


def arrives(kind, text):
    """What the launcher reads from the text, which must also be what the child gets."""
    settings = structure_settings(kind, yaml_text.read_text(text, "s.yaml")[0])
    restored = restore_settings(kind, json.loads(json.dumps(unstructure(settings))), ())
    assert restored == settings and repr(unstructure(restored)) == repr(unstructure(settings))
    return restored


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (
            dict[str, Any],
            "{a: false, b: 'false', c: 1e-3, d: '1e-3'}",
            {"a": False, "b": "false", "c": 0.001, "d": "1e-3"},
        ),
        (dict, "{a: [True, {b: 0.10}], 1: null}", {"a": [True, {"b": 0.1}], "1": None}),
        (list[Any], "[off, 007, 1:30, '3', +3, 1e999]", ["off", "007", "1:30", "3", 3, "1e999"]),
        (tuple[int, str, float], "[1, 2, 3]", (1, "2", 3.0)),
        (frozenset[int], "[2, 1, 2]", frozenset({1, 2})),
        (Sequence[bool | str], "[false, 'false', no, auto]", (False, "false", False, "auto")),
        (list[str | int], "[3, '3', x]", [3, "3", "x"]),
        (list[bool | float], "[1, true]", [1.0, True]),
        (list[int | None], "['3', null]", [3, None]),
        (Mapping[int, Level], "{4: 1, 8: HIGH}", {4: Level.LOW, 8: Level.HIGH}),
        (dict[Level, Inner], "{1: {size: '4'}}", {Level.LOW: Inner("4")}),
        (list[Literal["a", "A", True, None]], "[A, true, null]", ["A", True, None]),
    ],
)
def test_values_arrive_as_typed(kind, text, value):
    assert repr(arrives(kind, text)) == repr(value)


TEXTS = st.sampled_from(["false", "True", "on", "1", "007", "1e-3", "3.10", "null", "", " 1", "a b"])
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | FLOATS | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)
# Each is an annotation, with a strategy for its values.
SINGLE = st.sampled_from(
    [
        (str, TEXTS),
        (int, st.integers()),
        (bool, st.booleans()),
        (Level, st.sampled_from(Level)),
        (float | None, st.none() | FLOATS),
        (bool | str, st.booleans() | TEXTS),
        (str | int | float, TEXTS | st.integers() | FLOATS),
        (int | bool, st.integers() | st.booleans()),
        (Inner, st.builds(Inner, st.integers() | TEXTS, st.sampled_from(Level), FLOATS)),
    ]
)
KEYS = st.sampled_from([(str, TEXTS), (int, st.integers()), (bool, st.booleans()), (Level, st.sampled_from(Level))])


def containers(inner):
    return st.one_of(
        inner.map(lambda item: (list[item[0]], st.lists(item[1], max_size=3))),
        st.builds(lambda a, b: (tuple[a[0], b[0]], st.tuples(a[1], b[1])), inner, inner),
        st.builds(lambda a, b: (dict[a[0], b[0]], st.dictionaries(a[1], b[1], max_size=3)), KEYS, inner),
        KEYS.map(lambda item: (set[item[0]], st.sets(item[1], max_size=2))),
    )


@given(st.recursive(SINGLE | st.just((Any, ANYTHING)), containers, max_leaves=4), st.data())
def test_any_value_of_any_type_survives(case, data):
    kind, values = case
    value = data.draw(values)
    arrived = arrives(kind, json.dumps(unstructure(value)))
    assert arrived == value and repr(unstructure(arrived)) == repr(unstructure(value))


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        (tuple[int, str], "[1]", r"expected a list of 2, as \[integer, text\], and got one of 1"),
        (tuple[str, int], "[1, a]", "1: expected a whole number"),
        (dict[int, str], "{1: a, 01: b}", "sets 1 a second time"),
        (set, "[[1]]", "cannot hold lists"),
        (list[date], "[2020-01-01]", "0: a setting cannot have the type date"),
        (make_dataclass("Dated", [("day", date, field(default=date.min))]), "{}", "day: a setting cannot have"),
    ],
)
def test_mistakes(kind, text, message):
    with pytest.raises(BadValue, match=message):
        arrives(kind, text)


LANE = """
from dataclasses import dataclass, field
from pathlib import Path
from launcher.lane import Lane

@dataclass(frozen=True)
class Settings:
    extra: dict = field(default_factory=dict)
    source: Path | str | None = None

def run(settings, context):
    if settings.source is not None:
        assert any(settings.source.iterdir())
        (settings.source / "weights.bin").read_bytes()
    return {"extra": repr(settings.extra).replace(str(context.output), "OWN")}

LANE = Lane(summary="Show the settings", settings=Settings, run=run)
"""


@pytest.fixture
def own(workspace):
    workspace.write("site/showing.py", LANE)
    workspace.write("site/showing-1.dist-info/METADATA", "Name: showing\nVersion: 1\n")
    workspace.write("site/showing-1.dist-info/entry_points.txt", "[launcher.lanes]\nshow = showing:LANE\n")
    workspace.env["PYTHONPATH"] = str(workspace.path / "site")
    return workspace


@pytest.mark.parametrize("overrides", [(), ("vars.y=${oc.select:vars.x}",)], ids=["simple", "omegaconf"])
def test_quotes_survive_sweeps_references_and_overrides(own, overrides):
    own.write(
        "s.yaml",
        "vars: {x: 0, y: '${vars.x}'}\nsweep: {vars.x: [false, 'false']}\n"
        "steps: {a: {lane: show, with: {extra: {x: '${vars.y}', lr: 1e-3, to: '${output}/x'}}}}",
    )
    shown = [task["metrics"]["extra"] for task in own.json("run", "s.yaml", *overrides)["tasks"]]
    assert shown == [repr({"x": x, "lr": 0.001, "to": "OWN/x"}) for x in (False, "false")]


def test_a_file_missing_from_an_earlier_output_names_the_setting(own):
    sources = {"path": "${output:some}/absent", "file": "${output:some}", "empty": "${output:none}"}
    steps = {"none": {"command": ["true"]}, "some": {"command": ["touch", "${output}/other"]}}
    steps |= {name: {"lane": "show", "with": {"source": source}} for name, source in sources.items()}
    own.write("s.yaml", json.dumps({"steps": steps}))
    tasks = by_id(own.json("run", "s.yaml", status=1))
    problems = {"path": "/absent. The step some wrote other.", "file": "/weights.bin. The step", "empty": " is empty"}
    for name, problem in problems.items():
        log = Path(tasks[name]["log"]).read_text()
        assert f"error: steps.{name}.with.source: " in log and problem in log and "Traceback" not in log
