"""export.json, which lists the files of an `export` output that make up the model. Only those are ever uploaded."""

import json
from pathlib import Path
from typing import NamedTuple

from launcher.lane import LaneError

from ..inputs.completeness import MAKE_AGAIN, read_json_object

FORMAT = 1
FILE = "export.json"


class Manifest(NamedTuple):
    target: str
    # The folder of the output that holds the files. It is empty if they are at the top.
    folder: str
    # Each one's size in bytes, by its name.
    files: dict[str, int]


def write_manifest(output: Path, manifest: Manifest) -> None:
    (output / FILE).write_text(json.dumps({"format": FORMAT, **manifest._asdict()}, indent=2))


def read_manifest(output: Path) -> Manifest:
    """Also checks that every file is there, and whole."""
    record = read_json_object(path := output / FILE)
    try:
        if record["format"] > FORMAT:
            raise LaneError(f"{path} has format {record['format']}, from a newer release. Upgrade launch.")
        manifest = Manifest(record["target"], record["folder"], dict(record["files"]))
        sizes = {output / manifest.folder / name: size for name, size in manifest.files.items()}
    except (KeyError, TypeError, ValueError) as error:
        raise LaneError(f"{path} is damaged ({error!r}). {MAKE_AGAIN}") from None
    for file, size in sizes.items():
        # A card may be edited before it is uploaded.
        if not file.is_file() or (file.name != "README.md" and file.stat().st_size != size):
            raise LaneError(f"{file} is missing, or is not of the size that {FILE} gives. {MAKE_AGAIN}")
    return manifest
