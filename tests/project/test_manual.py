"""The manual's examples and the starter specs work as written. The slow ones are in end_to_end/test_tutorials.py."""

import re
import runpy
import tomllib

import pytest
from manual import follow, sections
from random_model import TINY, write_random_model
from workspaces import ROOT, by_id, doc_examples, states

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    targets = [(page.parent / name if name else page, anchor) for name, anchor in links]
    assert [path for path, _ in targets if not path.exists()] == []
    assert [(path.name, anchor) for path, anchor in targets if anchor and anchor not in anchors(path)] == []


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.slow
def test_the_script_tutorial_runs_locally(workspace):
    page = sections("tutorial-script.md")
    printed = follow(workspace, *(text for heading, text in page.items() if not heading.startswith(("5.", "6."))))
    assert "TRITON_F32_DEFAULT" in printed and "0.997" in printed and "2.965" in printed
    assert (workspace.path / "weight.txt").read_text() == "2.965\n"
    trained = [task for task in workspace.json("status")["tasks"] if task["step"] == "train"]
    assert [task["state"] for task in trained] == ["cached", "cached", "succeeded"]
    assert trained[0]["metrics"]["loss"] > trained[1]["metrics"]["loss"] > trained[2]["metrics"]["loss"]
    # A command's curves.jsonl is plotted, with a line for each point of the sweep.
    charts = re.findall(r"<figure.*?</figure>", (workspace.path / "report.html").read_text(), re.S)
    assert [chart.count("<polyline") for chart in charts if ">loss<" in chart] == [2]


@pytest.mark.parametrize(
    ("page", "shown"),
    [
        ("cards.md", "NVIDIA H200"),
        ("commands.md", "results/greet"),
        pytest.param("environments.md", "six 1.16.0", marks=pytest.mark.slow),
        ("experiments.md", "is train.2 (lr=0.1)"),
        ("formats.md", '"succeeded"'),
        ("rules.md", "--xla_gpu_enable_triton_gemm=false"),
        ("spec.md", "hello cluster"),
    ],
)
def test_a_pages_opening_example_runs(workspace, page, shown):
    assert shown in follow(workspace, sections(page)[""])


@pytest.mark.parametrize(
    ("page", "shown"),
    [("checking.md", "eval_qad"), ("lanes.md", "score"), ("export.md", "export"), ("modal.md", 'gpu="T4"')],
)
def test_a_costly_opening_example_plans(workspace, tiny_folder, page, shown):
    (workspace.path / HUB_MODEL).parent.mkdir()
    (workspace.path / HUB_MODEL).symlink_to(tiny_folder)
    workspace.env["HF_HUB_OFFLINE"] = "1"
    opening = re.sub(r"^launch (run|check) ", "launch plan ", sections(page)[""], flags=re.M)
    assert shown in follow(workspace, opening)


def test_the_figures_commands_name_real_benchmarks_and_flags():
    commands = re.findall(r"python (benchmarks/\S+)(.*)", (ROOT / "docs/figures.md").read_text())
    assert len(commands) > 8
    for script, arguments in commands:
        source = (ROOT / script).read_text()
        assert [flag for flag in re.findall(r"--[\w-]+", arguments) if flag not in source] == []


@pytest.fixture
def lane_package(workspace):
    """What `pip install .` would leave for the manual's pyproject.toml, without changing the tests' environment."""
    project = tomllib.loads(doc_examples("extending.md", "toml")[0])["project"]
    points = project["entry-points"]["launcher.lanes"] | {"lines": "lines:LANE"}
    listed = "".join(f"{name} = {value}\n" for name, value in points.items())
    workspace.write("words-1.dist-info/METADATA", f"Name: {project['name']}\nVersion: {project['version']}\n")
    workspace.write("words-1.dist-info/entry_points.txt", f"[launcher.lanes]\n{listed}")
    workspace.write("words.py", doc_examples("extending.md", "python")[0])
    workspace.write("lines.py", doc_examples("extending.md", "python")[1])
    workspace.env["PYTHONPATH"] = str(workspace.path)
    return workspace


def test_a_lane_is_added_as_the_manual_says(lane_package):
    assert "the file to count" in follow(lane_package, sections("extending.md")["Adding a lane"])
    assert states(lane_package.json("status")) == {"count": "succeeded"}


def test_the_example_display_is_shown(lane_package):
    lane_package.write("spec.yaml", "steps: {sort: {lane: lines, with: {text: words.py}}}")
    assert re.search(r"/sorted$", lane_package.launch("run", "spec.yaml").stdout, re.M)
    lane_package.launch("report", "-o", "report.html")
    page = (lane_package.path / "report.html").read_text()
    assert "Length of each line" in page and "Letters against lines" in page


def test_the_example_spec_plans(workspace, tiny_folder):
    workspace.write("spec.yaml", doc_examples("spec.md", "yaml")[1])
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
def test_the_full_size_examples_plan(workspace, name):
    # Its one head has a size that uzu takes.
    tiny_folder = write_random_model(workspace.path / "model", **TINY | {"heads": 1, "groups": 1})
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


def test_the_large_model_example_plans(workspace, tiny_folder):
    (workspace.path / HUB_MODEL).parent.mkdir()
    (workspace.path / HUB_MODEL).symlink_to(tiny_folder)
    example = sections("lanes.md")["Large models"].replace("launch check ", "launch plan ")
    assert "yaqa.quantize" in follow(workspace, example)


def test_the_example_lane_runs(workspace):
    workspace.write("site/words.py", doc_examples("extending.md", "python")[0])
    workspace.write("site/words-1.dist-info/METADATA", "Name: words\nVersion: 1\n")
    workspace.write("site/words-1.dist-info/entry_points.txt", "[launcher.lanes]\nwords = words:LANE\n")
    workspace.write("spec.yaml", "steps: {count: {lane: words, with: {text: spec.yaml}}}")
    workspace.env["PYTHONPATH"] = str(workspace.path / "site")
    assert workspace.json("run", "spec.yaml")["tasks"][0]["metrics"] == {"words": 7}


def test_the_generated_tables_are_current():
    regenerated = runpy.run_path(ROOT / "scripts/generate_docs.py")["regenerated"]
    pages = {path.name: text for path in (ROOT / "docs").glob("*.md") if "<!-- generated" in (text := path.read_text())}
    assert sorted(pages) == ["cards.md", "models.md", "rules.md"]
    assert {name: regenerated(text) for name, text in pages.items()} == pages, "run scripts/generate_docs.py"
