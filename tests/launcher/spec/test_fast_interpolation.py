"""Whatever the fast interpolation resolves, OmegaConf resolves to the same values of the same types."""

import copy
import random
from collections import Counter

import pytest

from launcher.base.errors import BadValue
from launcher.base.scalars import Quoted
from launcher.spec import fast_interpolation, omegaconf_adapter
from launcher.spec.expansion_limits import check_expansion
from launcher.spec.fast_interpolation import NeedsOmegaConf

ENVIRONMENT = {
    "WORD": "some text",
    "NUMBER": "12",
    "EMPTY": "",
    "NULL_TEXT": "null",
    "REFERENCE": "${vars.a}",
    "BACKSLASH": "a\\",
    "MARKER": "???",
    "ESCAPED_MARKER": "\\???",
    "null": "a variable with a keyword's name",
}
NUMBERS = [Quoted("false"), Quoted("1e-3"), 0, -3, 7, 0.5, -0.0, 1e22, 1e-7]
LITERALS = ["x", "/", " ", "é", "1", "1e-3", "null", "true", "$", "{", "}", "'", '"', ":", ",", "?", "??", "\n"]
RESOLVERS = [
    "${output}",
    "${output:train}",
    "${output:_a1}",
    "${outputs:train}",
    "${best:a-b,eval:val/loss,min,mean:vars.seed}",
    *(f"${{oc.env:{name}}}" for name in ENVIRONMENT if name.isupper() and "MARKER" not in name),
]
# Escapes, missing values, mistakes, and syntax that only OmegaConf knows.
AWKWARD = [
    *["\\${output}", "\\\\${output}", "${ output }", "${output.a}", "${output:.}", "${oc.select:output,x}"],
    *[
        "\\",
        "\\\\",
        "\\${vars.a}",
        "\\\\${vars.a}",
        "???",
        "\\???",
        "${",
        "${}",
        "${vars.a",
        "${vars..a}",
        "$${vars.a}",
    ],
    *["${vars.absent}", "${vars.a.absent}", "${used}", "${vars}", "${.a}", "${ vars.a }", "${vars.list.0}"],
    *["${vars.list[0]}", "${vars.${vars.a}}", "${vars.with-dash}", "${unknown:x}", "${oc.select:vars.a}"],
    *[
        "${output:1}",
        "${output:null}",
        "${output:True}",
        "${output:INF}",
        "${output:nan}",
        "${output:a-b}",
        "${output:}",
        "${best:a,nan,min}",
        "${best:a, b, min}",
        "${outputs:a,1.0}",
    ],
    *["${oc.env:UNSET_}", "${oc.env:UNSET_,x}", "${oc.env:null}", "${oc.env:MARKER}", "${oc.env:ESCAPED_MARKER}"],
]
SWEPT_KEYS = ["vars.a", "vars.b", "vars.deep.er.c", "vars.deep.er", "vars.list", "vars.with-dash", "new.key", "used"]
AWKWARD_SWEPT_KEYS = ["vars.list.0", "vars.list[0]", "vars.list.9", "vars.a.inner", "vars.b.inner", "vars.0"]


def random_case(rng):
    """A spec and a sweep point. Values refer to earlier ones, so that most specs are valid and have no circle."""

    def text(keys):
        kinds = [LITERALS, RESOLVERS, [f"${{{key}}}" for key in keys] or LITERALS, AWKWARD]
        return "".join(map(rng.choice, rng.choices(kinds, [10, 4, 10, 1], k=rng.choice([0, 1, 1, 1, 2, 3]))))

    def value(keys, depth=0):
        kind = rng.choices(["text", "number", "null", "list", "dict"], [14, 4, 1, depth < 2, depth < 2])[0]
        if kind == "list":
            return [value(keys, depth + 1) for _ in range(rng.randrange(3))]
        if kind == "dict":
            return {name: value(keys, depth + 1) for name in rng.sample(["inner", "a.b", "0"], rng.randrange(3))}
        return text(keys) if kind == "text" else rng.choice(NUMBERS) if kind == "number" else None

    keys = ["vars.a", "vars.b", "vars.deep.er.c", "vars.deep.er", "vars.list"]
    variables = {
        "a": value([]),
        "b": value(keys[:1]),
        "deep": {"er": {"c": value(keys[:2])}},
        "list": [value(keys[:3])],
        "with-dash": 1,
    }
    swept = rng.sample(SWEPT_KEYS, rng.randrange(3)) + rng.sample(AWKWARD_SWEPT_KEYS, rng.random() < 0.1)
    return {"vars": variables, "used": value(keys)}, {key: value(keys[: rng.randrange(2)]) for key in swept}


def agrees(spec, point):
    """False if the spec is left to OmegaConf. Otherwise the whole spec and its sections must resolve as there."""
    untouched = copy.deepcopy((spec, point))
    try:
        check_expansion(spec)
        fast = fast_interpolation.resolve(spec, point)
    except (NeedsOmegaConf, BadValue):
        return False
    assert (spec, point) == untouched
    try:
        # `repr` tells 1 from 1.0 and from "1", and compares the order of keys.
        assert repr(fast) == repr(omegaconf_adapter.resolve(spec, point)), untouched
    except BadValue as error:
        pytest.fail(f"only OmegaConf refuses {untouched}: {error}")
    assert repr(fast_interpolation.resolve(spec, point, "used")) == repr(fast["used"])
    return True


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.delenv("UNSET_", raising=False)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


def test_random_specs_resolve_as_in_omegaconf():
    rng, total = random.Random(0), 800
    compared = [case for case in (random_case(rng) for _ in range(total)) if agrees(*case)]
    # Declining everything would agree too. So many specs, with each feature among them, must have been compared.
    assert len(compared) > 0.4 * total
    features = [
        "${vars.deep.er.c}",
        "${vars.deep.er}",
        "${vars.list}",
        "${output}",
        "${output:",
        "${oc.env:",
        "None",
        "1e+22",
    ]
    counts = Counter(feature for spec, _ in compared for feature in features if feature in repr(spec))
    assert all(counts[feature] >= 10 for feature in features), counts
    assert sum(bool(point) for _, point in compared) > 0.2 * total


@pytest.mark.parametrize("piece", AWKWARD)
def test_awkward_text_is_declined_or_resolves_as_in_omegaconf(piece):
    for text in (piece, f"x{piece}", f"{piece}${{vars.a}}"):
        spec = {"vars": {"a": 1, "b": text, "list": [2], "with-dash": 3}, "used": "${vars.b}"}
        agrees(spec, {})
        agrees(spec, {"vars.b": 4})
        agrees(spec | {"used": "x${vars.a}"}, {"vars.b": 4, "vars.a": text})


@pytest.mark.parametrize("used", ["${vars.a}?", "${vars.a}${vars.b}", "${oc.env:BACKSLASH}${vars.a}?"])
def test_pieces_that_join_into_the_missing_marker(used):
    agrees({"vars": {"a": "??", "b": "?", "c": used}, "used": "${vars.c}"}, {})


@pytest.mark.parametrize("sweep", [None, {"vars.a": ["${vars.b}", 2]}, "${vars.axes}", "text ${vars.b}"])
def test_a_section_resolves_as_in_omegaconf(sweep):
    spec = {"vars": {"a": "???", "b": 1, "axes": {"vars.a": [3]}}} | ({"sweep": sweep} if sweep else {})
    assert repr(fast_interpolation.resolve(spec, {}, "sweep")) == repr(omegaconf_adapter.resolve(spec, {}, "sweep"))


def test_the_usual_interpolations_need_no_omegaconf():
    spec = {"vars": {"a": "???", "b": "${vars.a}/x"}, "used": ["${vars.b}", "${output:step}/${vars.a}"]}
    assert fast_interpolation.resolve(spec, {"vars.a": 2})["used"] == ["2/x", "${output:step}/2"]
