"""Specs and site files as people write them."""

import pytest

from launcher.base.errors import LaunchError
from launcher.spec.document import Document
from launcher.spec.graph import build_job
from launcher.spec.steps import Flags

SPEC = "vars: {word: grüß}\nresources:\n  gpu: T4\n  time: 1:30:00\n\nsteps:\n  a:\n    command: [echo, '${vars.word}', 3.10, off]\n"


def tasks(folder, data, *overrides):
    path = folder / "my spéc.yaml"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return build_job(Document(path, overrides), Flags()).tasks


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\r\n", "\r", " \n\n"])
def test_encodings_and_line_endings_change_nothing(tmp_path, encoding, ending):
    (clean,) = tasks(tmp_path, SPEC)
    assert clean.command == ("echo", "grüß", "3.10", "off") and clean.options.resources.time.seconds == 5400
    assert tasks(tmp_path, SPEC.replace("\n", ending).encode(encoding)) == (clean,)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"```yaml\n{SPEC}```\n", r":1: this is a Markdown fence"),
        (SPEC.replace("  time", "\xa0\xa0time"), r":4: this has U\+00A0"),
        (SPEC.replace("gpu: ", "gpu:\xa0"), r":3: this has U\+00A0"),
        (SPEC.replace("steps", "Steps"), r":6: Steps: unknown key. Did you mean 'steps'"),
        (SPEC.replace("vars.word", "HOME"), r":8: .*For a shell variable write \$NAME"),
        (SPEC.replace("vars.word", "file"), r":8: .*For a shell variable write \$NAME"),
        (SPEC.replace("grüß", "'${vars.word}'"), r":1: vars.word: .*Break the circle"),
    ],
)
def test_slips_are_named_with_their_line(tmp_path, text, message):
    with pytest.raises(LaunchError, match=message):
        tasks(tmp_path, text)


def test_a_fence_or_an_odd_space_in_a_script_is_only_text(tmp_path):
    (task,) = tasks(tmp_path, "steps:\n  a:\n    command:\n      - cat\n      - |\n        ```\n        \xa0x\n")
    assert task.command[1] == "```\n\xa0x\n"


@pytest.mark.parametrize("form", ["${{vars.v{0}}}", "${{.v{0}}}", "${{oc.select:vars.v{0}}}"])
def test_interpolations_that_explode_are_refused(tmp_path, form):
    lines = "".join(f"  v{n + 1}: '{form.format(n) * 9}'\n" for n in range(30))
    with pytest.raises(LaunchError, match="expand to more than 16 MiB"):
        tasks(tmp_path, f"vars:\n  v0: x\n{lines}steps: {{a: {{command: ['true']}}}}")


def test_long_chains_are_refused(tmp_path):
    lines = "".join(f"  v{n}: ${{vars.v{n + 1}}}\n" for n in range(2000))
    with pytest.raises(LaunchError, match="may lead through 64"):
        tasks(tmp_path, f"vars:\n{lines}  v2000: x\nsteps: {{a: {{command: ['true']}}}}")
    for number in range(40):
        (tmp_path / f"{number}.yaml").write_text(f"extends: {number + 1}.yaml")
    with pytest.raises(LaunchError, match="32 deep"):
        Document(tmp_path / "0.yaml")


def test_a_swept_key_does_not_reach_an_alias_of_its_mapping(tmp_path):
    text = "steps:\n  a: {command: [x], env: &both {N: '0'}}\n  b: {command: [x], env: *both}\nsweep: {steps.a.env.N: [1, 2]}"
    assert [task.options.env["N"] for task in tasks(tmp_path, text)] == ["1", "2", "0"]


def test_a_name_in_an_error_is_not_terminal_markup(workspace):
    workspace.write("spec.yaml", '"\\e]0;title\\a": 1')
    shown = workspace.launch("plan", "spec.yaml", status=2).stderr
    assert "title" in shown and not {"\x1b", "\a"} & set(shown)
