"""Memory, ladders, cards and money, with the manual's lane of a user's own, whose sizes are known exactly."""

import json
from pathlib import Path

import pytest
from sites import CHECKPOINTING
from workspaces import CONFIGS, H100, T4, by_id, doc_examples

from launcher.check import rehearsing
from launcher.hardware.target import GpuRequest, catalog_target
from launcher.software.packages import Software

# It stands for a device that holds two rows, whatever a rehearsal says.
GREEDY = """
    from dataclasses import dataclass
    from launcher.lane import Lane, halvings

    @dataclass(frozen=True)
    class Settings:
        rows: int = 8
        most: int = 2

    def run(settings, context):
        print("trying", settings.rows)
        if settings.rows > settings.most:
            bytearray(2**60)
        return {"rows": settings.rows}

    LANE = Lane(summary="", settings=Settings, run=run, ladder=lambda settings: {"rows": halvings(settings.rows)})
"""


@pytest.fixture
def own(workspace):
    workspace.write("site/squares.py", doc_examples("extending.md", "python")[2])
    workspace.write("site/greedy.py", GREEDY)
    workspace.write("site/own-1.dist-info/METADATA", "Name: own\nVersion: 1\n")
    workspace.write(
        "site/own-1.dist-info/entry_points.txt", "[launcher.lanes]\nsquares = squares:LANE\ngreedy = greedy:LANE\n"
    )
    workspace.write("spec.yaml", "steps: {a: {lane: squares, with: {rows: 65536, batch_size: 65536}}}")
    workspace.write("greedy.yaml", "steps: {a: {lane: greedy}}")
    workspace.env["PYTHONPATH"] = str(workspace.path / "site")
    return workspace


def test_a_table_by_card_counts_what_is_live(own):
    own.write("launch-site.yaml", "prices: {t4: 0.6, l4: 0.8, a100: 2.1, h100: 1.5}")
    document = own.json("check", "spec.yaml", "--gpu", "t4,a100,h100")
    assert [card["ok"] for card in document["cards"]] == [False, True, True] and document["gpu"] == "h100"
    # A batch and its square are 16 GiB each.
    assert all(32768 < task["peak_mib"] < 1.06 * 32768 for task in document["tasks"])
    shown = own.launch("check", "spec.yaml", "--gpu", "t4,a100,h100").stdout
    assert "It would fit with: steps.a.with.batch_size=16384" in shown and "Take h100, the cheapest" in shown


def test_auto_takes_the_cheapest_of_the_backends_cards_that_fits(own):
    own.fake_gpus(H100, T4)
    assert own.json("plan", "spec.yaml", "--gpu", "auto")["tasks"][0]["target"] == "1 x NVIDIA H100 80GB HBM3"
    own.write("command.yaml", "steps: {a: {command: ['true']}}")
    assert "Chose t4, the smallest" in own.launch("run", "command.yaml", "--gpu", "auto").stderr
    own.write("launch-site.yaml", "prices: {t4: 0.6, l4: 0.1}\nsites: {modal: {prices: {t4: 0.05}}}")
    assert own.json("check", "command.yaml", "--gpu", "auto", "--on", "modal")["gpu"] == "t4"
    own.fake_gpus(T4)
    assert "none of the cards can run this job" in own.launch("run", "spec.yaml", "--gpu", "auto", status=3).stderr


def test_a_remote_run_is_checked_first(own, modal):
    refused = own.launch("run", "spec.yaml", "--on", "modal", "--gpu", "t4", status=3).stderr
    assert "--no-check" in refused and "steps.a.with.batch_size=16384" in refused
    assert not list(own.path.glob(".launch/runs/*"))


def test_auto_chooses_on_the_device_what_check_foresaw(own):
    own.write("launch-site.yaml", "cards: {small: {arch: 8.9, memory_mib: 1000, multiprocessors: 1}}")
    job = ["spec.yaml", "steps.a.with={rows: 1024, batch_size: auto}", "resources.cpu_fallback=true", "--gpu", "small"]
    assert own.json("check", *job)["tasks"][0]["chosen"] == {"batch_size": 256}
    (task,) = own.json("run", *job)["tasks"]
    assert "chose batch_size=256" in own.launch("logs").stdout and task["metrics"] == {"total": 1024 * 65536}


def test_after_running_out_of_memory_a_lane_steps_down_its_ladder(own):
    (task,) = own.json("run", "greedy.yaml")["tasks"]
    assert (task["attempts"], task["metrics"]) == (3, {"rows": 2}) and "went on with rows=2" in task["warnings"][-1]
    assert own.json("run", "greedy.yaml")["tasks"][0]["state"] == "cached"
    (task,) = own.json("run", "greedy.yaml", "steps.a.with.most=0", status=1)["tasks"]
    assert (task["attempts"], task["cause"]) == (4, "oom")
    (task,) = own.json("run", "greedy.yaml", "steps.a.with.most=4", "retry.oom=0", status=1)["tasks"]
    assert task["attempts"] == 1
    assert own.json("resume")["tasks"][0]["metrics"] == {"rows": 4}


def test_times_come_from_past_runs_where_there_are_some(workspace):
    workspace.write("launch-site.yaml", "prices: {cpu: 3600}")
    workspace.write("spec.yaml", "steps: {a: {command: [sleep, '0.1']}, b: {command: ['true']}}")
    assert workspace.json("check", "spec.yaml")["cards"][0]["seconds"] is None
    ran = by_id(workspace.json("run", "spec.yaml", "steps.b=null"))["a"]
    tasks = by_id(workspace.json("check", "spec.yaml"))
    assert (tasks["a"]["seconds"], tasks["a"]["time_basis"], tasks["b"]["seconds"]) == (
        ran["seconds"],
        "past runs",
        None,
    )
    assert tasks["a"]["cost"] == pytest.approx(ran["cost"]) == pytest.approx(ran["seconds"])


@pytest.mark.parametrize("backend", ["local", "slurm", "modal"])
def test_a_run_stops_at_its_budget_and_keeps_its_checkpoint(request, workspace, backend):
    if backend != "local":
        request.getfixturevalue(backend).configure(prices={"cpu": 3600})
    else:
        workspace.write("launch-site.yaml", "prices: {cpu: 3600}")
    workspace.write("job.sh", CHECKPOINTING)
    workspace.write("spec.yaml", "steps: {a: {command: [bash, job.sh]}, b: {command: ['true'], needs: [a]}}")
    result = workspace.launch("run", "spec.yaml", "--on", backend, "--max-cost", "1.5", "--json", status=1)
    stopped = json.loads(result.stdout)
    assert [task["state"] for task in stopped["tasks"]] == ["cancelled"] * 2 and stopped["cost"] >= 1.5
    assert "reached its --max-cost" in result.stderr and "Pass a higher" in workspace.launch("resume", status=2).stderr
    resumed = workspace.json("resume", "--max-cost", "1000")
    workspace.launch("fetch")
    assert (
        resumed["cost"] > stopped["cost"] and Path(resumed["tasks"][0]["output"], "saved").read_text() == "checkpoint\n"
    )


@pytest.mark.parametrize(
    ("site", "arguments", "message"),
    [
        ("", ["--max-cost", "5"], "needs a price for cpu"),
        ("prices: {l4: 1}", ["--max-cost", "5", "--gpu", "t4"], "needs a price for t4"),
        ("", ["--max-cost", "$5"], "with no currency"),
        ("prices:\n  t4: cheap", [], "launch-site.yaml:2: prices.t4: expected a number"),
        ("", ["--gpu", "t4,"], "names no card"),
        ("", ["--gpu", "l4,t5"], "Did you mean 't4'"),
    ],
)
def test_bad_prices_and_cards(workspace, site, arguments, message):
    workspace.write("launch-site.yaml", site)
    workspace.write("spec.yaml", "resources: {cpu_fallback: true}\nsteps: {a: {command: ['true']}}")
    assert message in workspace.launch("run", "spec.yaml", *arguments, status=2).stderr


def test_without_the_compiler_the_check_is_an_estimate_and_names_the_extra(monkeypatch):
    target = catalog_target(GpuRequest("t4", 1))
    assert rehearsing.why_estimated(target) is None
    monkeypatch.setattr(rehearsing, "inspect_software", lambda *_: Software(packages={"jax": "0.12.1"}))
    monkeypatch.setattr(rehearsing, "cuda_compiler", rehearsing.cuda_compiler.__wrapped__)
    assert "[check]" in rehearsing.why_estimated(target)


@pytest.mark.parametrize(
    "site", [(CONFIGS / "site.yaml").read_text(), doc_examples("checking.md", "yaml")[0]], ids=["starter", "manual"]
)
def test_the_example_site_files_are_read(workspace, site):
    workspace.write("launch-site.yaml", site)
    assert workspace.json("check", CONFIGS / "smoke.yaml", "--gpu", "h100,t4")["gpu"] == "t4"
    assert "sbatch" in workspace.launch("plan", CONFIGS / "smoke.yaml", "--on", "cluster").stdout.lower()
