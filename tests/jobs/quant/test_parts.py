"""The parts of a joined matrix: their factors, and their codes inside lalamo's one grid."""

from itertools import product

import jax
import numpy as np
import pytest

from launcher_jobs.formats import NumberFormat
from launcher_jobs.joined import JoinedFormat, Part, parts_of
from launcher_jobs.quant.grid import Rounded
from launcher_jobs.quant.packing import pack, unpack
from launcher_jobs.quant.parts import join_packed, split_packed, take_part
from launcher_jobs.runtime.mesh import on_device, to_host
from launcher_jobs.sketch.blocks import split_outputs
from launcher_jobs.sketch.fisher import Factors
from launcher_jobs.targets import GGUF_TYPES

MLX_GRIDS = [NumberFormat(bits, size, float_offset=True) for bits in (2, 4, 5, 8) for size in (32, 128)]


def random_codes(random, rows, grid):
    groups = rows, 256 // grid.group_size
    scales = random.uniform(0.001, 0.1, groups) * (random.choice([-1, 1], groups) if grid.signed_scales else 1)
    zero_points = np.full(groups, grid.middle_code) if grid.symmetric else random.uniform(0, grid.max_code, groups)
    return pack(Rounded(random.choice(grid.codes, (*groups, grid.group_size)), scales, zero_points), grid)


def values(packed, grid):
    """As lalamo computes them, but with no rounding."""
    codes, scales, zero_points = (np.asarray(array, np.float64) for array in unpack(packed, grid))
    offsets = packed.packed_zero_points.astype(np.float64) if grid.float_offset else -scales * zero_points
    return (codes * scales[..., None] + offsets[..., None]).reshape(len(codes), -1)


@pytest.mark.parametrize("grids", [list(GGUF_TYPES.values()), MLX_GRIDS], ids=["gguf", "mlx"])
def test_any_three_grids_are_held_exactly_and_come_back(grids):
    random, parts = np.random.default_rng(0), (Part("q", 0, 4), Part("k", 4, 6), Part("v", 6, 8))
    for chosen in product(grids, repeat=3):
        format = JoinedFormat(tuple(zip(parts, chosen, strict=True)))
        given = [random_codes(random, part.rows, grid) for part, grid in format.parts]
        joined = join_packed(given, format)
        assert np.array_equal(values(joined, format.as_stored), np.concatenate(list(map(values, given, chosen))))
        for before, after in zip(jax.tree.leaves(given), jax.tree.leaves(split_packed(joined, format)), strict=True):
            assert before.dtype == after.dtype and np.array_equal(before, after), chosen


def as_matrix(triangles, size):
    """A factor that is stored whole or in blocks."""
    triangles = np.atleast_2d(triangles)
    matrix, blocks = np.zeros((size, size), np.float32), len(triangles)
    for rows, triangle in zip(split_outputs(np.arange(size), blocks), triangles, strict=True):
        row, column = (rows[each] for each in np.tril_indices(len(rows)))
        matrix[row, column] = matrix[column, row] = triangle
    return matrix


@pytest.mark.slow
@pytest.mark.parametrize("blocks", [1, 2, 8])
@pytest.mark.parametrize("kind", ["mixer.qkvg_projection", "mlp.up_projection"])
def test_a_part_has_its_own_corner_of_the_output_factor_and_its_share_of_the_trace(kind, blocks):
    random, size = np.random.default_rng(0), 512 // blocks
    stored = random.uniform(1, 2, (blocks, size * (size + 1) // 2)).astype(np.float32)
    whole, weights, inputs = as_matrix(stored, 512), random.random((512, 32), np.float32), np.ones(528, np.float32)
    parts = parts_of(kind, 512, {"num_heads": 6, "num_groups": 1, "head_dim": 64})
    assert sum(part.rows for part in parts) == 512
    for part in parts:
        with on_device(jax.devices()[0]):
            own, factors = to_host(take_part(weights, Factors(inputs, stored[0] if blocks == 1 else stored), part=part))
        rows, kept = slice(part.start, part.stop), as_matrix(factors.output, part.rows)
        assert np.array_equal(own, weights[rows])
        assert np.array_equal(kept, whole[rows, rows] * (as_matrix(np.ones_like(factors.output), part.rows) > 0))
        assert factors.output.shape[-1] <= stored.shape[-1]
        # Only where blocks cut q, k and v unevenly is any entry lost.
        assert np.array_equal(kept, whole[rows, rows]) or (blocks > 1 and part.module == "self_attn.q_proj")
        np.testing.assert_allclose(factors.input, kept.trace() / whole.trace(), rtol=1e-5)
