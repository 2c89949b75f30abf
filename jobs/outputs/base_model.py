"""The Hugging Face model that an output goes back to, and its licence. Neither is in lalamo's files."""

import re
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ..inputs.completeness import read_json_object
from ..inputs.models import HUB_ID, LICENSE_FILES, is_lalamo_folder, read_config

_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)
_LICENSE_KEYS = ("license", "license_name", "license_link")


@dataclass(frozen=True)
class BaseModel:
    """Any part may be unknown. A folder has no hub id, and the first release recorded only that."""

    repo: str | None = None
    model_type: str | None = None
    # The keys of its card that name the licence.
    license: dict[str, str] = field(default_factory=dict)


def base_model(folder: Path, repo: str | None) -> BaseModel:
    """Of the model in `folder`. `repo` is its hub id, if it came from the hub."""
    if not is_lalamo_folder(folder):
        return BaseModel(repo, read_config(folder).get("model_type"), _license(folder / "README.md"))
    record: Mapping[str, Any] = read_json_object(path) if (path := folder / "provenance.json").is_file() else {}
    while record and "base_model" not in record:
        if hub_id := HUB_ID.fullmatch(str(record["settings"].get("model"))):
            return BaseModel(hub_id["repo"])
        record = model_record(record)
    return BaseModel(**record.get("base_model", {}))


def model_record(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """From a step's provenance, that of the model which it read. It is empty if no step made that."""
    return next((each for each in record["sources"] if each["lane"] not in ("yaqa.calibrate", "qad.dataset")), {})


def _license(card: Path) -> dict[str, str]:
    if not card.is_file() or not (block := _FRONT_MATTER.match(card.read_text("utf-8-sig", errors="replace"))):
        return {}
    try:
        metadata = dict(yaml.safe_load(block[1]) or {})
    except (yaml.YAMLError, TypeError, ValueError):
        print(f"note: the metadata of {card} is not a YAML mapping, so its licence is unknown.", file=sys.stderr)
        return {}
    # The hub allows a list of licences, of which it shows the first.
    values = {key: metadata.get(key) for key in _LICENSE_KEYS}
    return {key: str(value[0] if isinstance(value, list) else value) for key, value in values.items() if value}


def copy_license_files(source: Path, destination: Path) -> None:
    """Most licences ask that a copy go with every derived model."""
    for path in filter(Path.is_file, (path for pattern in LICENSE_FILES for path in source.glob(pattern))):
        shutil.copyfile(path, destination / path.name)
