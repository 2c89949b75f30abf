"""What this installation has: its lanes with their settings, the cards that it knows, and the starter specs."""

import os
from dataclasses import MISSING
from importlib.resources import files
from pathlib import Path
from typing import TypedDict

from ..base.typed import type_name, typed_fields, unstructure
from ..hardware.catalog import cards
from ..hardware.probes import probe
from ..hardware.target import card_id
from ..plugins import LANES, installed, load_lane


class LaneDescription(TypedDict):
    name: str
    summary: str
    shardable: bool
    settings: list[dict[str, object]]


def describe_lanes(name: str | None) -> list[LaneDescription]:
    """The named lane, or else all of them."""
    return [_describe_lane(each) for each in ([name] if name else sorted(installed(LANES)))]


def _describe_lane(name: str) -> LaneDescription:
    lane, settings = load_lane(name), []
    settings_type: type = lane.settings
    for field, kind in typed_fields(settings_type).values():
        default = field.default if field.default_factory is MISSING else field.default_factory()
        settings.append(
            {"name": field.name, "type": type_name(kind), "required": default is MISSING}
            | {"default": None if default is MISSING else unstructure(default), "help": field.metadata.get("help", "")}
        )
    return {"name": name, "summary": lane.summary, "shardable": lane.merge is not None, "settings": settings}


def describe_devices(*, catalog: bool) -> list[dict[str, object]]:
    """The visible cards, or those of the catalog."""
    named = [(card.id, card.device) for card in cards()] if catalog else [(card_id(d), d) for d in probe(os.environ)]
    rows = [{"card": name, **unstructure(device), "families": device.families} for name, device in named]
    return [{key: value for key, value in row.items() if key != "selector"} for row in rows]


def write_starter_specs(folder: Path) -> dict[Path, bool]:
    """Returns each file, and whether it was written. One that is there already stays as it is."""
    folder.mkdir(parents=True, exist_ok=True)
    starters = {folder / each.name: each for each in files("launcher_configs").iterdir() if each.name.endswith(".yaml")}
    is_new = {path: not os.path.lexists(path) for path in sorted(starters)}
    for path in filter(is_new.get, starters):
        path.write_bytes(starters[path].read_bytes())
    return is_new
