"""A model's README: the hub's metadata, how to run the model, and its provenance in a form for people to read."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from .base_model import BaseModel
from .provenance import JsonObject

_LALAMO_USE = """## Use

`lalamo.LanguageModel.load` opens this folder. lalamo 0.17.0 reads int4 zero points only inside `jax.set_mesh`, which
`launch exec -- lalamo chat FOLDER` sees to. `provenance.json` has the steps below for programs.
"""


def write_model_card(folder: Path, record: JsonObject, base: BaseModel) -> None:
    """The card of a lalamo folder that stays on the user's machines. It names files, without their folders."""
    named = with_paths(record, lambda path: path.name)
    write_card(folder, base, {"library_name": "lalamo"}, [_LALAMO_USE], named)


def write_card(
    folder: Path, base: BaseModel, metadata: Mapping[str, object], sections: Sequence[str], record: JsonObject | None
) -> None:
    """`metadata` is for the hub, beside what `base` says. `sections` come before the steps of `record`."""
    origin = f"[{base.repo}](https://huggingface.co/{base.repo})" if base.repo else "a local model"
    named = base.license.get("license_name") or base.license.get("license")
    front_matter = {**({"base_model": base.repo} if base.repo else {}), **base.license, **metadata}
    parts = [
        f"---\n{yaml.safe_dump(front_matter, sort_keys=False)}---\n\n# Model card\n",
        f"Made by `launch` from {origin}, whose licence{f' ({named})' if named else ''} and limits apply to it.\n",
        *sections,
    ]
    steps = {json.dumps(step): step for step in _steps(record)}.values() if record else ()
    for number, step in enumerate(steps, start=1):
        facts = step["settings"] | {name: step[name] for name in ("counts", "versions") if name in step}
        lines = [f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in facts.items()]
        parts += [f"## {number}. {step['lane']}\n", code_block(lines)]
    (folder / "README.md").write_text("\n".join(parts), encoding="utf-8", errors="replace")


def with_paths(value: Any, shown: Callable[[PurePosixPath], str]) -> Any:
    """A JSON value in which each absolute path is replaced by what `shown` makes of it."""
    if isinstance(value, dict):
        return {key: with_paths(item, shown) for key, item in value.items()}
    if isinstance(value, list):
        return [with_paths(item, shown) for item in value]
    return shown(PurePosixPath(value)) if isinstance(value, str) and value.startswith("/") else value


def code_block(lines: Sequence[str]) -> str:
    """An indented Markdown code block, so that no name or value is read as markup."""
    return "".join(f"    {line}\n" for line in lines)


def _steps(record: JsonObject) -> Iterator[JsonObject]:
    """Every record nested in this one, earliest step first."""
    for source in record["sources"]:
        yield from _steps(source)
    yield record
