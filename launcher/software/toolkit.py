"""Finds CUDA toolkits on the machine, and system libraries that would hide those of the CUDA wheels."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..base.frozen import frozen_kw_only

SYSTEM_CUDA = Path("/usr/local/cuda")

_LIBRARY = re.compile(r"lib[\w+-]+(?=\.so)")
# The libraries of the CUDA toolkit, cuDNN and NCCL. It leaves out the driver (libcuda, libnvidia-*), curl and CUPS.
_TOOLKIT_LIBRARY = re.compile(r"lib(cu(?!rl|ps|da$)|nv(?!idia)|nccl|npp|OpenCL|accinj|checkpoint|pcsampling)")


@frozen_kw_only
class Toolkit:
    nvcc: str | None = None
    # The ptxas of a toolkit or wheel that is known to be CUDA 13 or later.
    ptxas13: str | None = None
    # Entries of LD_LIBRARY_PATH whose libraries would be loaded in place of the wheels' own.
    shadowing: tuple[str, ...] = ()
    # The shadowing entries that must stay on the path, because they also hold the driver or unrelated libraries.
    needed: tuple[str, ...] = ()


def find_toolkit(environment: Mapping[str, str], python_path: Sequence[Path]) -> Toolkit:
    wheels = [wheel for folder in python_path for wheel in _entries(folder / "nvidia")]
    homes = [Path(environment[name]) for name in ("CUDA_HOME", "CUDA_PATH") if environment.get(name)]
    if on_path := shutil.which("nvcc", path=environment.get("PATH")):
        homes.append(Path(on_path).parent.parent)
    # A wheel's name does not tell which programs it has: CUDA 12's nvcc wheel has ptxas but no nvcc.
    homes += [*wheels, SYSTEM_CUDA]

    def programs(name: str) -> Iterator[Path]:
        return (path for home in homes if shutil.which(path := home / "bin" / name))

    wheel_libraries = {library for wheel in wheels for library in _libraries(wheel / "lib")}
    shadowing = {
        entry: libraries
        for entry in environment.get("LD_LIBRARY_PATH", "").split(os.pathsep)
        if entry and wheel_libraries and wheel_libraries & (libraries := _libraries(Path(entry)))
        if Path(entry).resolve().parent not in [wheel.resolve() for wheel in wheels]
    }
    return Toolkit(
        nvcc=next(map(str, programs("nvcc")), on_path),
        ptxas13=next((str(path) for path in programs("ptxas") if _is_cuda13(path.parent.parent)), None),
        shadowing=tuple(shadowing),
        needed=tuple(entry for entry, found in shadowing.items() if not all(map(_TOOLKIT_LIBRARY.match, found))),
    )


def _entries(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(folder.iterdir())
    return []


def _libraries(folder: Path) -> set[str]:
    return {match[0] for path in _entries(folder) if (match := _LIBRARY.match(path.name))}


def _is_cuda13(home: Path) -> bool:
    names = [home.resolve().name, *(path.name for path in _entries(home / "lib64"))]
    return any(re.fullmatch(r"(cu|cuda-|libcudart\.so\.)1[3-9](\.\d+)*", name) for name in names)
