import jax
import numpy as np
import pytest

from launcher_jobs.model.targets import largest


@pytest.mark.parametrize(("size", "k"), [(128256, 64), (50257, 8), (100, 100)])
def test_the_largest_values_are_those_that_a_sort_finds(size, k):
    spread = np.random.default_rng(0).standard_normal(size, np.float32)
    # The largest are anywhere, or all in the last blocks, or tied with many others, or all below zero.
    values = np.stack([spread, np.sort(spread), spread.round(), spread - 100])
    top, indices = map(np.asarray, jax.jit(largest, static_argnums=1)(values, k))
    np.testing.assert_array_equal(top, -np.sort(-values)[:, :k])
    np.testing.assert_array_equal(np.take_along_axis(values, indices, -1), top)
    assert all(len(set(row)) == k for row in indices)
