"""Which edits and settings make a lane run again."""

import pytest
from workspaces import by_id, states

from launcher.store.lane_code import lane_files

LANE = """
    from dataclasses import dataclass
    from launcher.lane import Lane, setting

    @dataclass
    class Settings:
        size: int = 1
        threads: int = setting("How many.", default=1, affects_result=False)

    def run(settings, context):
        from . import NAME_work, shared
        return {"size": settings.size}

    lane = Lane(summary="A test.", settings=Settings, run=run)
"""


@pytest.fixture
def reran(workspace):
    workspace.fake_packages(pair="1")
    workspace.write(
        "packages/pair-1.dist-info/entry_points.txt", "[launcher.lanes]\nleft = pair.left:lane\nright = pair.right:lane"
    )
    for name in ("left", "right"):
        workspace.write(f"packages/pair/{name}.py", LANE.replace("NAME", name))
    for name in ("__init__", "shared", "left_work", "right_work"):
        workspace.write(f"packages/pair/{name}.py", "")
    workspace.write("spec.yaml", "steps: {left: {lane: left}, right: {lane: right}}")

    def run(*arguments):
        found = states(workspace.json("run", "spec.yaml", *arguments))
        return [name for name, state in found.items() if state != "cached"]

    assert run() == ["left", "right"]
    return run


def test_an_edit_reruns_only_the_lanes_that_import_the_file(workspace, reran):
    workspace.write("packages/pair/right_work.py", "A = 1")
    assert reran() == ["right"]
    workspace.write("packages/pair/shared.py", "A = 1")
    assert reran() == ["left", "right"]


def test_only_settings_that_affect_the_result_count(workspace, reran):
    assert reran("steps.left.with.threads=4") == []
    planned = by_id(workspace.json("plan", "spec.yaml", "steps.left.with.size=2"))
    assert planned["left"]["why"].endswith("setting size was 1 and is 2") and planned["right"]["cached"]


def test_training_is_no_part_of_calibration():
    calibrate, train = (set(lane_files(lane)) for lane in ("yaqa.calibrate", "qad.train"))
    assert any("/train/" in name for name in train) and not any("/train/" in name for name in calibrate)
    assert any("/calibrate/" in name for name in calibrate) and not any("/calibrate/" in name for name in train)
