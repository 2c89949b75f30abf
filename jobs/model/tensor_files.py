"""Reading and writing safetensors files a tensor at a time."""

import json
import mmap
import os
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import jax
import numpy as np
from lalamo.safetensors import SFTensorInfo

from launcher.lane import LaneError, phase

from ..inputs.checkpoints import read_header
from .lazy import LazyArray
from .threads import in_threads

type AnyArray = LazyArray | np.ndarray | jax.Array

# Smaller tensors are read. Larger ones are mapped, which copies nothing but holds a file descriptor.
_MAPPED_BYTES = 2**22


class _OpenFile:
    """A file that stays open while any of its tensors is referred to, so that it may be renamed or removed."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        # Each mapping counts as resident memory, so the many slices of one tensor, such as its experts, share one.
        self._mappings: weakref.WeakValueDictionary[tuple[int, int], mmap.mmap] = weakref.WeakValueDictionary()

    def read(self, start: int, size: int) -> np.ndarray:
        """The bytes count towards the process's memory only until the result is dropped."""
        if os.fstat(self._descriptor).st_size < start + size:
            raise LaneError(f"{self._path} was cut short while it was being read. Restore it, and run the step again.")
        if size < _MAPPED_BYTES:
            return np.frombuffer(os.pread(self._descriptor, size, start), np.uint8)
        skipped, flags = start % mmap.ALLOCATIONGRANULARITY, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        if (mapped := self._mappings.get((start, size))) is None:
            mapped = mmap.mmap(self._descriptor, skipped + size, flags, mmap.PROT_READ, offset=start - skipped)
            self._mappings[start, size] = mapped
        return np.frombuffer(mapped, np.uint8, size, skipped)


def open_tensors(path: Path) -> tuple[dict[str, LazyArray], dict[str, str]]:
    """A file's tensors, unread, and its metadata."""
    _, metadata = read_header(path)
    file = _OpenFile(path)
    header_size = int.from_bytes(file.read(0, 8).tobytes(), "little")
    header = json.loads(file.read(8, header_size).tobytes())
    header.pop("__metadata__", None)

    def parts(info: SFTensorInfo) -> Iterator[np.ndarray]:
        yield file.read(8 + header_size + info.start, info.size).view(info.dtype).reshape(info.shape)

    infos = {name: SFTensorInfo.from_dict(entry) for name, entry in header.items()}
    return {name: LazyArray(info.shape, info.dtype, partial(parts, info)) for name, info in infos.items()}, metadata


@phase("disk")
def write_tensors(path: Path, tensors: Mapping[str, AnyArray], metadata: Mapping[str, str]) -> None:
    """Writes the same bytes as lalamo's `safe_write`, with only a few tensors in memory at a time."""
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.alignment, name))
    header: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    starts, end = [], 0
    for name in names:
        starts.append(end)
        end += tensors[name].nbytes
        header[name] = SFTensorInfo(tensors[name].dtype, tensors[name].shape, (starts[-1], end)).to_dict()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)

    def write(tensor: AnyArray, start: int) -> None:
        with path.open("r+b") as file:
            file.seek(8 + len(text) + start)
            for part in tensor.parts() if isinstance(tensor, LazyArray) else [np.asarray(tensor)]:
                file.write(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)

    jobs = zip(map(tensors.__getitem__, names), starts, strict=True)
    in_threads([(partial(write, tensor, start), tensor.nbytes) for tensor, start in jobs])
