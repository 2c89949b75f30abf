"""Which code may import which."""

import ast
import re

from workspaces import ROOT


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        package = path.relative_to(ROOT).parent.parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parents = package[: len(package) + 1 - node.level] if node.level else ()
                yield ".".join([*parents, *filter(None, [node.module])])


def test_the_launcher_imports_no_lane_and_no_numeric_library():
    found = {name.partition(".")[0] for name in imports("launcher")}
    assert "click" in found and not found & {"jobs", "launcher_jobs", "jax", "lalamo", "numpy", "torch"}


def test_lanes_use_only_the_lane_api():
    assert {name for name in imports("jobs") if name.partition(".")[0] == "launcher"} == {"launcher.lane"}


def test_no_lane_mentions_a_card():
    cards = re.compile(r"\b(t4|[ahb]\d00|nvidia|cuda|ampere|hopper)\b", re.I)
    assert [path.name for path in (ROOT / "jobs").rglob("*.py") if cards.search(path.read_text())] == []
