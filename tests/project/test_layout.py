"""Which code may import which, and that the manual's examples are real."""

import ast
import re
import runpy

import pytest
from workspaces import ROOT, by_id, doc_examples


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


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_example_spec_plans(workspace, tiny_folder):
    workspace.write("spec.yaml", doc_examples("spec.md", "yaml")[0])
    tasks = workspace.json("plan", "spec.yaml", f"vars.model={tiny_folder}")["tasks"]
    assert [task["step"] for task in tasks] == ["calibrate"] * 10 + ["mine"] * 2


def test_the_quality_protocol_plans(workspace, tiny_folder):
    for name in ("valid", "test"):
        workspace.write(f"corpus/wiki.{name}.raw", f"{name} text " * 10000)
    tasks = by_id(
        workspace.json("plan", ROOT / "configs/wikitext.yaml", "vars.corpus=corpus", f"vars.model={tiny_folder}")
    )
    assert tasks["quantize"]["settings"]["within_groups"] and not tasks["rtn"]["settings"]["within_groups"]
    assert [tasks[step]["settings"][key] for step in ("calibrate", "eval_yaqa") for key in ("samples", "tokens")] == [
        128,
        256,
        32,
        512,
    ]


@pytest.mark.parametrize("name", ["llama-1b", "qwen3-8b"])
def test_the_full_size_examples_plan(workspace, tiny_folder, name):
    workspace.env["HF_TOKEN"] = "unused"
    here = [
        f"vars.model={tiny_folder}",
        "vars.data=builtin:prompts",
        "resources.cpu_fallback=true",
        "resources.memory=1G",
    ]
    here += [f"{scope}resources.cpus=1" for scope in ("", "steps.quantize.", "steps.dataset.")]
    tasks = by_id(workspace.json("plan", ROOT / f"configs/{name}.yaml", *here, "--gpu", "h100"))
    assert tasks["quantize"]["settings"]["for_uzu"] and tasks["dataset"]["settings"]["tokens"] == 2048


def test_the_example_lane_runs(workspace):
    workspace.write("site/words.py", doc_examples("architecture.md", "python")[0])
    workspace.write("site/words-1.dist-info/METADATA", "Name: words\nVersion: 1\n")
    workspace.write("site/words-1.dist-info/entry_points.txt", "[launcher.lanes]\nwords = words:LANE\n")
    workspace.write("spec.yaml", "steps: {count: {lane: words, with: {text: spec.yaml}}}")
    workspace.env["PYTHONPATH"] = str(workspace.path / "site")
    assert workspace.json("run", "spec.yaml")["tasks"][0]["metrics"] == {"words": 7}


def test_the_generated_tables_are_current():
    regenerated = runpy.run_path(ROOT / "scripts/generate_docs.py")["regenerated"]
    pages = {path.name: text for path in (ROOT / "docs").glob("*.md") if "<!-- generated" in (text := path.read_text())}
    assert sorted(pages) == ["cards.md", "rules.md"]
    assert {name: regenerated(text) for name, text in pages.items()} == pages, "run scripts/generate_docs.py"
