"""A spec past the limits is refused with a clear error, by a process that may use only 1 GB."""

import json
import subprocess
import sys

import pytest

BIG = "x" * 10**6


def echo(*words, step=None, **keys):
    return json.dumps({"steps": {"a": {"command": ["echo", *words], **(step or {})}}, **keys})


def doubling(reference, first="x" * 1000):
    return {"v0": first} | {f"k{n}": f"v{n}" for n in range(40)} | {f"v{n + 1}": reference(n) for n in range(40)}


ALIASES = f"a: &a {BIG}\nb: [{', '.join(['*a'] * 5000)}]"
NESTED_ALIASES = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} {'[' * 30}*a{n}{']' * 30}\n" for n in range(100))
CREATED = ", ".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(40))
DEEP = "${vars." * 3000 + "a" + "}" * 3000
CASES = {
    "nested": (echo(DEEP, vars={"a": "a"}),),
    "nested before an override": (echo(DEEP, vars={"a": "a"}), "vars.a=b"),
    "nested in an override": (echo(vars={"a": "a"}), f"vars.a={DEEP}"),
    "nested in a resolver": (echo("${oc.create:" + "[" * 3000 + "]" * 3000 + "}"),),
    "deep override": (echo(), "env." + "a." * 5000 + "a=1"),
    "deep swept key": (echo(), "sweep.env." + "a." * 5000 + "a=[1]"),
    "chain": (echo("${vars.v70}", vars={"v0": 1} | {f"v{n + 1}": f"${{vars.v{n}}}" for n in range(70)}),),
    "points": (echo("${vars.big}${vars.i}", vars={"i": 0, "big": BIG}, sweep={"vars.i": list(range(5000))}),),
    "shards": (echo(BIG, step={"shards": 5000}),),
    "shared by steps": (json.dumps({"env": {"A": BIG}, "steps": {f"s{n}": {"command": ["a"]} for n in range(5000)}}),),
    "swept value": (echo("${vars.a}" * 5000, vars={"a": 0}, sweep={"vars.a": ["x", BIG]}),),
    "escaped swept value": (echo("${vars.a}", vars={"a": 0, "b": BIG}, sweep={"vars.a": ["\\${vars.b}" * 2000]}),),
    "many axes": (echo(sweep={f"env.A{n}": [1, 2] for n in range(20_000)}),),
    "environment": (echo("${oc.env:LONG}" * 20_000),),
    "computed keys": (echo("${vars.v40}", vars=doubling(lambda n: f"${{vars.${{vars.k{n}}}}}" * 2, BIG)),),
    "computed lists": (echo(vars=doubling(lambda n: [f"${{vars.${{vars.k{n}}}}}"] * 2)),),
    "quoted select": (echo(vars=doubling(lambda n: f"${{oc.select:'vars.v{n}'}}" * 2)),),
    "decode": (echo(vars=doubling(lambda n: f"${{oc.decode:'\\${{vars.v{n}}}'}}" * 2, BIG)),),
    "created": (echo(vars={"a": "${oc.create:'{a0: &a0 [x], " + CREATED + "}'}"}),),
    "aliases": (ALIASES,),
    "nested aliases": (NESTED_ALIASES,),
}


def refusal(workspace, *overrides):
    done = subprocess.run(
        ["prlimit", f"--as={2**30}", sys.executable, "-m", "launcher", "plan", "s.yaml", *overrides],
        cwd=workspace.path,
        env=workspace.env | {"LONG": "x" * 10**5},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 2 and len(done.stderr) < 1000, done.stderr[-1000:]
    assert any(limit in done.stderr for limit in ("16 MiB", "64", "32 deep", "100000", "limit of 10000")), done.stderr
    return done.stderr


@pytest.mark.parametrize("case", CASES)
def test_a_spec(workspace, case):
    text, *overrides = CASES[case]
    workspace.write("s.yaml", text)
    assert "s.yaml" in refusal(workspace, *overrides)


@pytest.mark.parametrize("text", [ALIASES, NESTED_ALIASES], ids=["wide", "deep"])
def test_a_site_file(workspace, text):
    workspace.write("s.yaml", echo())
    workspace.write("site.yaml", text)
    workspace.env["LAUNCH_SITE"] = "site.yaml"
    assert "site.yaml" in refusal(workspace)
