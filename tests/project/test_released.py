"""A program written against a release keeps working. surface.py says how a release is recorded."""

import json
import re

import pytest
from surface import surface
from workspaces import ROOT, Workspace

RECORDS = {path.parent.name: json.loads(path.read_text()) for path in (ROOT / "tests/stored").glob("*/surface.json")}


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    with Workspace(tmp_path_factory.mktemp("surface")) as workspace:
        return surface(workspace)


@pytest.mark.parametrize("version", sorted(RECORDS))
@pytest.mark.parametrize("part", ["flags", "Python names", "exit statuses", "JSON keys", "lane settings"])
def test_nothing_that_was_released_is_gone(today, version, part):
    assert RECORDS[version][part] and sorted(set(RECORDS[version][part]) - set(today[part])) == []


@pytest.mark.parametrize("version", sorted(RECORDS))
def test_nothing_that_was_released_requires_more(today, version):
    released = RECORDS[version]
    lanes = {line.split()[0] for line in released["lane settings"]}
    settings = {line for line in today["required lane settings"] if line.split()[0] in lanes}
    assert settings <= set(released["required lane settings"])

    def owner(line):
        return re.sub(r"\(.*|\.\w+ is abstract", "", line)

    parameters = {line for line in today["required Python parameters"] if owner(line) in released["Python names"]}
    assert sorted(parameters - set(released["required Python parameters"])) == []
