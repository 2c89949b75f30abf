"""What a calibration has left to do, whatever batch size and groups of layers its earlier attempts used."""

import re
from collections.abc import Collection, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from ..runtime.checkpoint import checkpoint_record

# The first release added the batch size to the name, and recorded the number of batches done.
_NAME = re.compile(r"sums-(?P<start>\d+)-(?P<stop>\d+)(-by-(?P<rows>\d+))?\.safetensors")
# The key of a checkpoint's record. It counts on through all passes.
SAMPLES_DONE = "samples_done"


class SavedSums(NamedTuple):
    """A checkpoint with the running sums of some layers."""

    file: Path
    layers: range
    samples_done: int


def sums_file(folder: Path, layers: range) -> Path:
    return folder / f"sums-{layers.start}-{layers.stop}.safetensors"


def saved_sums(folder: Path, samples: int) -> list[SavedSums]:
    """The checkpoints in `folder`. `samples` is the number in one pass."""
    saved = []
    for file in sorted(folder.glob("sums-*")):
        if name := _NAME.fullmatch(file.name):
            record = checkpoint_record(file)
            if rows := int(name["rows"] or 0):
                passes, batches = divmod(record, -(-samples // rows))
                record = {SAMPLES_DONE: passes * samples + batches * rows}
            saved.append(SavedSums(file, _layers(name), record[SAMPLES_DONE]))
    return saved


def was_begun_by_first_release(folder: Path) -> bool:
    """Whether it left the work in `folder`. That is noted in a file, since its own files go as the work goes on."""
    note = folder / "begun-by-format-1"
    if any(folder.glob("sums-*-by-*.safetensors")) or any(folder.glob("group-*.safetensors")):
        note.touch()
    return note.exists()


def remaining_groups(
    groups: Sequence[range], finished: Collection[int], saved: Sequence[SavedSums]
) -> list[tuple[range, SavedSums | None]]:
    """The unfinished layers in groups, each with the checkpoint that has got furthest with it.

    Layers go over the data together only if they are equally far, so a group is split where its checkpoint changes.
    """

    def furthest(layer: int) -> SavedSums | None:
        return max((each for each in saved if layer in each.layers), key=lambda each: each.samples_done, default=None)

    remaining = []
    for group in groups:
        for (is_finished, checkpoint), run in groupby(group, lambda layer: (layer in finished, furthest(layer))):
            if not is_finished:
                layers = list(run)
                remaining.append((range(layers[0], layers[-1] + 1), checkpoint))
    return remaining


def remove_finished_sums(folder: Path, finished: set[int]) -> None:
    """Deletes the checkpoints whose layers are all finished."""
    for file in folder.glob("sums-*"):
        if (name := _NAME.fullmatch(file.name)) and finished.issuperset(_layers(name)):
            file.unlink()


def _layers(name: re.Match[str]) -> range:
    return range(int(name["start"]), int(name["stop"]))
