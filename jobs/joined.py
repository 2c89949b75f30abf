"""Matrices whose parts have formats of their own. Nothing here imports JAX.

lalamo joins q, k and v in one matrix, and likewise up and gate. GGUF and MLX store them apart, so there each part can
have its own grid. In lalamo's file they then share one wider grid, which holds all their values exactly.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from .formats import UNQUANTIZED, NumberFormat


@dataclass(frozen=True)
class Part:
    """The rows of a joined matrix that are one module to Hugging Face, such as `self_attn.v_proj`."""

    module: str
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def shape_in(self, shape: Sequence[int]) -> tuple[int, int]:
        return self.rows, shape[-1]

    def name_in(self, matrix: str) -> str:
        """As in `layers.3.self_attn.v_proj`, given lalamo's name for the matrix."""
        return ".".join([*matrix.split(".")[:2], self.module])


@dataclass(frozen=True)
class JoinedFormat:
    """A grid for each part of a matrix, from its first rows to its last."""

    parts: tuple[tuple[Part, NumberFormat], ...]

    def __post_init__(self) -> None:
        starts, stops = ([getattr(part, end) for part, _ in self.parts] for end in ("start", "stop"))
        if len(self.parts) < 2 or starts != [0, *stops[:-1]] or any(part.rows <= 0 for part, _ in self.parts):
            raise ValueError("the parts must follow each other from the first row")
        if any(grid.hadamard or not (grid.symmetric or grid.float_offset) for _, grid in self.parts):
            raise ValueError("a part's grid is not rotated, and has no whole zero points")

    @property
    def as_stored(self) -> NumberFormat:
        """The grid in lalamo's file. Its scales are float32 where 16 bits would not hold every part's values."""
        grids = [grid for _, grid in self.parts]
        is_symmetric = all(grid.symmetric for grid in grids)
        are_alike = len({(grid.symmetric, grid.scale_dtype) for grid in grids}) == 1
        return NumberFormat(
            bits=max(grid.stored_bits for grid in grids),
            group_size=min(grid.group_size for grid in grids),
            symmetric=is_symmetric,
            scale_dtype=grids[0].scale_dtype if are_alike else "float32",
            float_offset=not is_symmetric,
        )

    def grid_at(self, row: int) -> NumberFormat:
        return next(grid for part, grid in self.parts if row < part.stop)

    def true_bytes(self, shape: Sequence[int]) -> int:
        return sum(grid.true_bytes(part.shape_in(shape)) for part, grid in self.parts)

    def stored_bytes(self, shape: Sequence[int], value_bytes: int) -> int:
        return self.as_stored.stored_bytes(shape, value_bytes)

    def total_bits(self, shape: Sequence[int], value_bytes: int) -> float:
        return sum(grid.total_bits(part.shape_in(shape), value_bytes) for part, grid in self.parts)


type MatrixFormat = NumberFormat | JoinedFormat
# The formats that a matrix may get, or that each of its parts may get, with the largest last.
type Options = Sequence[NumberFormat] | Mapping[Part, Sequence[NumberFormat]]


def parts_of(kind: str, rows: int, mixer: Mapping[str, Any]) -> list[Part]:
    """The modules in one of a layer's matrices, such as `mlp.up_projection`. `mixer` is lalamo's config of its mixer.

    There is none unless the matrix is q, k and v, or up and gate.
    """
    sizes = {}
    if kind == "mlp.up_projection":
        sizes = {"mlp.up_proj": rows // 2, "mlp.gate_proj": rows // 2}
    elif kind == "mixer.qkvg_projection":
        queries, keys = (mixer[count] * mixer["head_dim"] for count in ("num_heads", "num_groups"))
        sizes = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    bounds = pairwise(accumulate(sizes.values(), initial=0))
    return [Part(module, *each) for module, each in zip(sizes, bounds, strict=True) if sum(sizes.values()) == rows]


def is_unquantized(format: MatrixFormat) -> bool:
    return isinstance(format, NumberFormat) and format.bits == UNQUANTIZED


def grids_by_part(format: MatrixFormat) -> dict[Part | None, NumberFormat]:
    """None stands for the whole matrix."""
    return dict(format.parts) if isinstance(format, JoinedFormat) else {None: format}


def options_by_part(options: Options) -> dict[Part | None, Sequence[NumberFormat]]:
    """None stands for the whole matrix."""
    return dict(options.items()) if isinstance(options, Mapping) else {None: options}


def joined_format(grids: Mapping[Part | None, NumberFormat]) -> MatrixFormat:
    """Undoes `grids_by_part`. Parts that all have one grid are a whole matrix, and so are rounded together."""
    if len(set(grids.values())) == 1:
        return next(iter(grids.values()))
    return JoinedFormat(tuple((part, grid) for part, grid in grids.items() if part))


def largest(options: Options) -> MatrixFormat:
    """The format of a matrix unless a size is set, in which case none is larger."""
    return joined_format({part: each[-1] for part, each in options_by_part(options).items()})


def least_bits(options: Options, shape: Sequence[int], value_bytes: int) -> float:
    """The least that a matrix can add to a model's bits per weight, as `total_bits` counts it."""
    return sum(
        min(grid.total_bits(part.shape_in(shape) if part else shape, value_bytes) for grid in grids)
        for part, grids in options_by_part(options).items()
    )
