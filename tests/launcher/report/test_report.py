"""`launch report`, with the page in a real browser."""

import csv
import json
import shutil

import pytest
from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from workspaces import Workspace

MARKUP = "</title></svg><img src=x onerror=alert(1)><script>alert(1)</script>\x1b[31m"
LANE = """
    import json
    from dataclasses import dataclass
    from launcher.lane import Curve, Display, Lane, Listing, Scatter

    @dataclass(frozen=True)
    class Settings:
        bits: int
        note: str

    def run(settings, context):
        for step in range(1000):
            context.log(step, train_kl=1 / (settings.bits + step), broken=float("nan"))
        for layer in range(4):
            context.log(layer, error_by_layer=layer / settings.bits, **{settings.note: 1})
        parts = {"small": {"cost": 1, "none": None}, "unknown": {"cost": None}, settings.note: {"cost": settings.bits}}
        (context.output / "parts.json").write_text(json.dumps(parts) if settings.bits < 8 else "[1]")
        return {"kl": 1 / settings.bits, "size_mib": 10 * settings.bits, "note": settings.note, "formula": "=1+1"}

    curves = {"train_kl": Curve("Training loss"), "error_by_layer": Curve("Error by layer", "layer")}
    listings = Listing("Costly parts", "parts.json", largest_first="cost"), Listing("Never written", "other.json")
    display = Display(curves=curves, listings=listings, scatters=(Scatter("KL against size", "size_mib", "kl", "size (MiB)"),))
    LANE = Lane(summary="", settings=Settings, run=run, display=display)
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with Workspace(tmp_path_factory.mktemp("report")) as workspace:
        workspace.write("site/curved.py", LANE)
        workspace.write("site/curved-1.dist-info/METADATA", "Name: curved\nVersion: 1\n")
        workspace.write("site/curved-1.dist-info/entry_points.txt", "[launcher.lanes]\ncurved = curved:LANE\n")
        workspace.write("launch-site.yaml", "prices: {t4: 36, l4: 72}")
        workspace.env["PYTHONPATH"] = str(workspace.path / "site")
        steps = {
            "train": {"lane": "curved", "with": {"bits": 4, "note": MARKUP}},
            "after": {"command": ["test", "-z", "${output:train}"], "resources": {"gpu": "none"}},
        }
        spec = {
            "name": MARKUP,
            "resources": {"cpu_fallback": True, "cpus": 1},
            "steps": steps,
            "sweep": {"steps.train.with.bits": [4, 8]},
        }
        workspace.write("spec.yaml", json.dumps(spec))
        first = workspace.json("run", "spec.yaml", "--gpu", "t4", status=1)
        second = workspace.json(
            "run", "spec.yaml", "sweep.steps.train.with.bits=[4,2]", "env.SEED=1", "--gpu", "l4", status=1
        )
        yield workspace, first, second


def test_the_page_in_a_browser(runs):
    workspace, first, second = runs
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("it needs chromium on PATH")
    workspace.launch("report", first["run"], "-o", "one.html")
    workspace.launch("report", first["run"], second["run"], "-o", "two.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        page, events = browser.new_page(viewport={"width": 400, "height": 800}), []
        for kind in ("request", "dialog", "console", "pageerror"):
            page.on(kind, lambda _, kind=kind: events.append(kind))
        page.goto((workspace.path / "one.html").as_uri())
        assert (
            events == ["request"] and page.locator("script, img").count() == 0 and MARKUP[:30] in page.inner_text("h1")
        )
        assert page.locator(".node .name").all_text_contents() == ["train", "after"]
        assert (
            page.locator(".node.succeeded").count()
            == page.locator(".node.failed").count()
            == page.locator(".edge").count()
            == 1
        )
        tasks = page.locator(".tasks table")
        assert {"card", "time (s)", "host peak (MiB)", "cost"} <= set(tasks.locator("th").all_inner_texts())
        assert "Tesla T4" in tasks.inner_text() and "lalamo.activation_dtype = float32" in page.inner_text("body")

        large, small = (
            dot.bounding_box() for dot in page.get_by_role("img", name="KL against size").locator("circle").all()
        )
        assert small["x"] < large["x"] and small["y"] < large["y"]
        for name in ("Training loss", "Error by layer"):
            lines = page.get_by_role("img", name=name).locator("polyline").all()
            assert len(lines) == 2 and all(line.bounding_box()["width"] > 200 for line in lines)
        listing, text = page.locator(".listing"), page.inner_text("body")
        assert listing.locator("th").all_inner_texts() == ["name", "cost"] and "Never written" not in text
        assert [cell[:7] for cell in listing.locator("td").all_inner_texts()] == [
            MARKUP[:7],
            "4",
            "small",
            "1",
            "unknown",
            "",
        ]
        assert "parts.json is left out: it must be a list of objects" in text
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        page.goto((workspace.path / "two.html").as_uri())
        assert page.get_by_role("row", name="train.1 with.bits 8 2").is_visible()
        browser.close()


def test_the_table_and_the_csv(runs):
    workspace, first, _ = runs
    shown = workspace.launch("report", first["run"], "--csv", "rows.csv").stdout
    assert "0.125" in shown and "\x1b" not in shown and f"{first['run']}/report.html" in shown
    text = (workspace.path / "rows.csv").read_text()
    assert workspace.launch("report", first["run"], "--csv").stdout == text
    rows = list(csv.DictReader(text.splitlines()))
    assert [(row["steps.train.with.bits"], row["kl"], row["formula"]) for row in rows[:2]] == [
        ("4", "0.25", "'=1+1"),
        ("8", "0.125", "'=1+1"),
    ]
    assert float(rows[0]["cost"]) == pytest.approx(float(rows[0]["seconds"]) / 100) and int(rows[0]["host_mib"]) > 10


def test_two_runs_are_compared(runs):
    workspace, first, second = runs
    found = workspace.json("report", first["run"], second["run"])["differences"]
    changes = {each["key"]: (each["first"], each["second"]) for each in found if each["task"] == "train.1"}
    assert (changes["with.bits"], changes["metrics.kl"], changes["env.SEED"]) == ((8, 2), (0.125, 0.5), (None, "1"))
    assert changes["rewrites.lalamo.activation_dtype"] == ("float32", None) and "with.note" not in changes
    assert "do not differ" in workspace.launch("report", first["run"], first["run"]).stdout


def test_tensorboard_reads_what_a_lane_logs(runs):
    events = EventAccumulator(runs[1]["tasks"][0]["output"] + "/tensorboard").Reload()
    assert [(event.step, event.value) for event in events.Scalars("error_by_layer")] == [(n, n / 4) for n in range(4)]
    assert len(events.Scalars("train_kl")) == 1000 and "broken" not in events.Tags()["scalars"]
