"""A model folder's README, which shows its provenance in a form for people to read."""

import json
from collections.abc import Iterator
from pathlib import Path

from .provenance import JsonObject

_USE = """## Use

`lalamo.LanguageModel.load` opens this folder. lalamo 0.17.0 reads int4 zero points only inside `jax.set_mesh`, which
`launch exec -- lalamo chat FOLDER` sees to. The original model's licence and limits apply to this one.
"""


def _steps(record: JsonObject) -> Iterator[JsonObject]:
    """Every record nested in this one, earliest step first."""
    for source in record["sources"]:
        yield from _steps(source)
    yield record


def _block(lines: list[str]) -> str:
    """An indented Markdown code block, so that no name or value is read as markup."""
    return "".join(f"    {line}\n" for line in lines)


def write_model_card(folder: Path, record: JsonObject) -> None:
    steps = list({json.dumps(step): step for step in _steps(record)}.values())
    parts = [
        "---\nlibrary_name: lalamo\n---\n\n# Model card\n\nMade by `launch` from\n",
        _block([json.dumps(steps[0]["settings"].get("model"), ensure_ascii=False)]),
        "in the steps below. `provenance.json` has the same for programs.\n",
    ]
    for number, step in enumerate(steps, start=1):
        facts = step["settings"] | {name: step[name] for name in ("counts", "versions") if name in step}
        lines = [f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in facts.items()]
        parts += [f"## {number}. {step['lane']}\n", _block(lines)]
    (folder / "README.md").write_text("\n".join([*parts, _USE]), encoding="utf-8", errors="replace")
