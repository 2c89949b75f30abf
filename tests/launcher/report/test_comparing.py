"""`launch report` on sweeps and on many runs."""

import csv
import shutil
from statistics import stdev

import pytest
from experiments import sweep_spec
from playwright.sync_api import sync_playwright
from workspaces import Workspace


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    with Workspace(tmp_path_factory.mktemp("tuned")) as workspace:
        sweep_spec(workspace, rates=(1, 2), seeds=(0, 1, 5), special={"1 5": "fail"})
        first = workspace.json("run", "spec.yaml", status=1)["run"]
        second = workspace.json("run", "spec.yaml", "sweep.vars.rate=[4,1,2]", status=1)["run"]
        yield workspace, first, second


def test_tasks_are_sorted_and_averaged_over_seeds(tuned):
    workspace, first, _ = tuned
    document = workspace.json("report", first, "--sort", "loss")
    assert [task["loss"] for task in document["tasks"]] == [0, 1, 1, 2, 5, None]
    assert [(mean["point"], mean["tasks"], mean["metrics"]["loss"]) for mean in document["means"]] == [
        ({"vars.rate": 1}, 3, {"mean": 1.5, "std": pytest.approx(stdev([1, 2])), "count": 2}),
        ({"vars.rate": 2}, 3, {"mean": pytest.approx(2), "std": pytest.approx(stdev([0, 1, 5])), "count": 3}),
    ]
    assert "1.5 ± 0.71 (of 2)" in workspace.launch("report", first).stdout
    by_rate = workspace.json("report", first, "--sort", "loss", "--descending", "--over", "rate")
    assert by_rate["tasks"][0]["loss"] == 5 and [mean["point"]["vars.seed"] for mean in by_rate["means"]] == [5, 1, 0]


def test_an_added_point_is_the_only_difference(tuned):
    workspace, first, second = tuned
    found = workspace.json("report", first, second)["differences"]
    assert [(each["task"], each["key"], each["second"]) for each in found] == [
        (f"train.{n} (rate=4 seed={seed})", "exists", True) for n, seed in enumerate((0, 1, 5))
    ]


def test_a_result_that_runs_share_counts_once_in_a_mean(tuned):
    workspace, first, second = tuned
    document = workspace.json("report", "--name", "tune", "--sort", "loss")
    assert document["runs"] == [first, second] and len(document["tasks"]) == 15 and "differences" not in document
    assert [(mean["point"]["vars.rate"], mean["metrics"]["loss"]["count"]) for mean in document["means"]] == [
        (1, 2),
        (2, 3),
        (4, 3),
    ]
    rows = list(csv.DictReader(workspace.launch("report", "--name", "tune", "--csv").stdout.splitlines()))
    assert {row["run"] for row in rows} == {first, second}


def test_runs_of_one_point_each_are_told_apart_by_their_overrides(workspace):
    sweep_spec(workspace, sweep=None)
    runs = [
        workspace.json("run", "spec.yaml", f"vars.rate={rate}", f"vars.seed={seed}", "retry.failed=1")["run"]
        for rate in (1, 2)
        for seed in (0, 2)
    ]
    means = workspace.json("report", *runs)["means"]
    assert [(mean["point"], mean["metrics"]["loss"]["mean"]) for mean in means] == [
        ({"vars.rate": 1}, 2),
        ({"vars.rate": 2}, 1),
    ]
    # The same point and seed with other code is another experiment.
    workspace.write("train.py", (workspace.path / "train.py").read_text() + "\n# edited")
    again = workspace.json("run", "spec.yaml", "-m", "vars.rate=1", "vars.seed=0,2", "retry.failed=1")["run"]
    assert [mean["run"] for mean in workspace.json("report", *runs[:2], again)["means"]] == [*runs[:2], again]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sort los", "Did you mean 'loss'?"),
        ("--over vars.sead", "Did you mean 'vars.seed'?"),
        ("--name other", "passes the filter"),
        ("--descending", "Add --sort"),
    ],
)
def test_a_bad_flag_is_refused(tuned, flags, message):
    assert message in tuned[0].launch("report", *flags.split(), status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize(("rates", "seeds"), [(3, 1), (60, 5)])
def test_a_sweeps_page_in_a_browser(workspace, rates, seeds):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("it needs chromium on PATH")
    sweep_spec(workspace, rates=range(1, rates + 1), seeds=range(seeds))
    workspace.launch("run", "spec.yaml", "steps.train.cache=false")
    workspace.launch("report", "--sort", "loss", "-o", "page.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.goto((workspace.path / "page.html").as_uri())
        curves = page.get_by_role("img", name="loss", exact=True)
        assert curves.locator("polyline").count() == rates * seeds
        assert (
            "train." in (best := page.locator("figure").last.locator("li").first.inner_text())
            and "rate=2 seed=0" in best
        )
        against_rate = page.get_by_role("img", name="train: loss against rate")
        assert against_rate.locator("circle").count() == rates * seeds and against_rate.locator("polyline").count() == 1
        assert page.evaluate("document.documentElement.scrollHeight") < 3000
        assert page.evaluate("document.documentElement.scrollWidth") <= 1280
        browser.close()
