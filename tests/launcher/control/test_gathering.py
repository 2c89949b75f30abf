"""`${outputs:STEP}` and `${best:STEP,METRIC,min}`."""

import json

import pytest
from experiments import on_every_backend, reader, site_for, sweep_spec
from sites import shell
from workspaces import by_id, states

BEST = "${best:train,loss,min}"


def log(workspace, task):
    return workspace.launch("logs", task).stdout


def test_a_reader_runs_once_on_the_winner_or_on_all(workspace):
    listing = shell("cat ${outputs:train}/train.*/model")
    steps = {
        "low": reader(BEST),
        "high": reader("${best:train,loss,max}"),
        "all": reader("${outputs:train}", "index.json"),
    }
    sweep_spec(workspace, steps | {"links": listing})
    tasks = by_id(workspace.json("run", "spec.yaml"))
    assert list(tasks) == ["train.0", "train.1", "train.2", "low", "high", "all", "links"]
    # Of two equals the first wins.
    assert [log(workspace, task) for task in ("low", "high", "links")] == ["2 0", "1 0", "1 02 03 0"]
    assert json.loads(log(workspace, "all")) == [
        {key: tasks[f"train.{index}"][key] for key in ("point", "output", "metrics")} for index in range(3)
    ]
    winner = {"task": "train.1", "point": {"vars.rate": 2, "vars.seed": 0}, "value": 0}
    assert tasks["low"]["picks"] == {"best:train,loss,min": winner}
    assert f"{BEST} is train.1 (rate=2 seed=0): 0" in workspace.launch("status").stdout


def test_without_a_sweep_there_is_one_point(workspace):
    sweep_spec(workspace, {"low": reader(BEST), "all": reader("${outputs:train}", "index.json")}, sweep=None)
    workspace.launch("run", "spec.yaml")
    assert log(workspace, "low") == "2 0" and [each["point"] for each in json.loads(log(workspace, "all"))] == [{}]


def test_gathering_over_seeds_gives_a_reader_for_each_rate(workspace):
    workspace.write(
        "mean.py",
        """
        import json, sys
        losses = [each["metrics"]["loss"] for each in json.load(open(sys.argv[1] + "/index.json"))]
        json.dump({"loss": sum(losses) / len(losses)}, open(sys.argv[2] + "/metrics.json", "w"))
    """,
    )
    steps = {
        "mean": {"command": ["python", "-S", "mean.py", "${outputs:train,vars.seed}", "${output}"]},
        "of_means": reader("${best:mean,loss,min}", "metrics.json"),
        "by_mean": reader("${best:train,loss,min,mean:vars.seed}"),
        "each_seed": reader("${best:train,loss,min,vars.rate}"),
    }
    # The best single loss is at a rate whose mean is the worst.
    sweep_spec(workspace, steps, seeds=(0, 1), special={"3 0": "-5", "3 1": "20"})
    tasks = by_id(workspace.json("run", "spec.yaml"))
    assert [(tasks[f"mean.{n}"]["point"], tasks[f"mean.{n}"]["metrics"]["loss"]) for n in range(3)] == [
        ({"vars.rate": 1}, 1.5),
        ({"vars.rate": 2}, 0.5),
        ({"vars.rate": 3}, 7.5),
    ]
    assert [log(workspace, task) for task in ("of_means", "by_mean", "each_seed.0", "each_seed.1")] == [
        '{"loss": 0.5}',
        "2 0",
        "3 0",
        "2 1",
    ]
    assert list(tasks["by_mean"]["picks"].values()) == [{"task": "train.2", "point": {"vars.rate": 2}, "value": 0.5}]


def test_another_steps_metric_can_pick(workspace):
    score = shell(
        """read rate _ < ${output:train}/model; echo "{\\"val\\": {\\"acc\\": $rate}}" > ${output}/metrics.json"""
    )
    sweep_spec(workspace, {"score": score, "top": reader("${best:train,score:val.acc,max}")})
    workspace.launch("run", "spec.yaml")
    assert log(workspace, "top") == "3 0"


@on_every_backend
def test_points_that_fail_or_have_no_number_are_left_out_with_a_warning(request, workspace, backend):
    site = site_for(request, workspace, backend)
    steps = {
        "copy": shell("cp ${output:train}/m* ${output}"),
        "low": reader("${best:copy,loss,min}"),
        "all": reader("${outputs:train}", "index.json"),
    }
    spec = sweep_spec(workspace, steps, rates=(1, 2, 3, 4), special={"1 0": "nan", "2 0": "fail", "3 0": "none"})
    tasks = by_id(site.run(spec, status=1))
    assert [tasks[name]["state"] for name in ("train.1", "copy.1", "low", "all")] == [
        "failed",
        "skipped",
        "succeeded",
        "succeeded",
    ]
    assert log(workspace, "low") == "4 0" and [
        each["point"]["vars.rate"] for each in json.loads(log(workspace, "all"))
    ] == [1, 3, 4]
    assert tasks["low"]["warnings"] == [
        "${best:copy,loss,min} leaves out 3 of 4 points: copy.0 (rate=1 seed=0) reported a loss that is not a finite number; "
        "copy.1 (rate=2 seed=0) did not succeed; copy.2 (rate=3 seed=0) reported no loss."
    ]
    assert "leaves out 1 of 4 points" in tasks["all"]["warnings"][0]


def test_a_mean_with_a_seed_missing_cannot_win(workspace):
    sweep_spec(
        workspace,
        {"low": reader("${best:train,loss,min,mean:vars.seed}")},
        rates=(1, 2),
        seeds=(0, 1),
        special={"2 1": "nan"},
    )
    assert "would be averaged with one that is left out" in workspace.launch("run", "spec.yaml").stderr
    assert log(workspace, "low") == "1 0"


def test_with_nothing_to_pick_from_the_reader_is_skipped_or_fails(workspace):
    sweep_spec(
        workspace,
        {"low": reader(BEST), "after": shell("true", needs=["low"])},
        rates=(1, 2),
        special={"1 0": "fail", "2 0": "fail"},
    )
    tasks = by_id(workspace.json("run", "spec.yaml", status=1))
    assert [(tasks[name]["state"], tasks[name]["detail"]) for name in ("low", "after")] == [
        ("skipped", "it needs a point of train"),
        ("skipped", "it needs low"),
    ]
    sweep_spec(workspace, {"low": reader("${best:train,los,min}", cache=True)}, rates=(1, 2))
    for _ in ("made", "cached"):
        low = by_id(workspace.json("run", "spec.yaml", status=1))["low"]
        assert low["state"] == "failed" and "reported no los. Did you mean 'loss'?" in low["detail"]


def test_the_cache_follows_the_points_that_were_read(workspace):
    sweep_spec(
        workspace, {"low": reader(BEST, cache=True), "all": reader("${outputs:train}", "index.json", cache=True)}
    )

    def readers(rates):
        tasks = by_id(workspace.json("run", "spec.yaml", f"sweep.vars.rate={rates}"))
        assert tasks["low"]["picks"]
        return tasks["low"]["state"], tasks["all"]["state"], log(workspace, "low")

    assert readers([1, 4]) == ("succeeded", "succeeded", "1 0")
    assert readers([1, 4]) == ("cached", "cached", "1 0")
    assert readers([5, 1, 4]) == ("cached", "succeeded", "1 0")
    assert readers([5, 1, 4, 2]) == ("succeeded", "succeeded", "2 0")


def test_a_resume_that_mends_a_point_picks_again(workspace):
    sweep_spec(workspace, {"low": reader(BEST, cache=True)})
    flaky = "steps.train.command=[sh, -c, 'test ${vars.rate} != 2 -o $LAUNCH_ATTEMPT = 2 && python -S train.py ${vars.rate} 0']"
    workspace.launch("run", "spec.yaml", flaky, status=1)
    assert log(workspace, "low") == "1 0"
    document = workspace.json("resume")
    assert set(states(document).values()) == {"succeeded"} and not by_id(document)["low"]["warnings"]
    assert log(workspace, "low").endswith("2 0")


def test_a_lane_reads_a_winner(workspace):
    workspace.write(
        "site/shown.py",
        """
        from dataclasses import dataclass
        from pathlib import Path
        from launcher.lane import Lane

        @dataclass(frozen=True)
        class Settings:
            best: Path
            every: Path

        LANE = Lane(summary="", settings=Settings, run=lambda given, _: {"best": given.best.read_text(), "files": len([*given.every.iterdir()])})
    """,
    )
    workspace.write("site/shown-1.dist-info/METADATA", "Name: shown\nVersion: 1\n")
    workspace.write("site/shown-1.dist-info/entry_points.txt", "[launcher.lanes]\nshown = shown:LANE\n")
    workspace.env["PYTHONPATH"] = str(workspace.path / "site")
    sweep_spec(workspace, {"show": {"lane": "shown", "with": {"best": f"{BEST}/model", "every": "${outputs:train}"}}})
    assert by_id(workspace.json("run", "spec.yaml"))["show"]["metrics"] == {"best": "2 0", "files": 4}


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("${best:train,loss}", "cannot read ${best:train,loss}. Write ${best:STEP,METRIC,min}"),
        ("${best:train,loss,least}", "or ${best:STEP,METRIC,max}"),
        ("${outputs:}", "cannot read ${outputs:}"),
        ("${outputs:trian}", "there is no step 'trian'. Did you mean 'train'?"),
        ("${outputs:train,vars.sead}", "names vars.sead, which is not swept. Did you mean 'vars.seed'?"),
        ("${outputs:low}", "these steps wait for each other: low -> low"),
    ],
)
def test_a_bad_reference_is_refused_before_anything_runs(workspace, reference, message):
    sweep_spec(workspace, {"low": reader(reference)})
    error = workspace.launch("run", "spec.yaml", status=2).stderr
    assert error.startswith("error: spec.yaml:1: steps.low") and message in error
