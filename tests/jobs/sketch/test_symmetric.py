"""Symmetric matrices as panels and triangles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stock import assert_close

from launcher_jobs.runtime.mesh import device_sharding
from launcher_jobs.sketch.symmetric import (
    add_products,
    from_triangle,
    quadratic_form,
    to_triangle,
    trace,
    with_unit_norm,
    zero_panels,
)


@settings(max_examples=4)
@given(st.integers(300, 1700))
def test_panels_hold_a_symmetric_matrix(size):
    @jax.jit
    def computed(vectors):
        panels = add_products(zero_panels((), size, device_sharding("replicated")), vectors, vectors)
        return panels, quadratic_form(with_unit_norm(panels), vectors)

    vectors = np.random.default_rng(size).standard_normal((1, 6, size), np.float32)
    (panels, forms), whole = computed(vectors), vectors[0].T @ vectors[0]
    assert_close(from_triangle(jnp.asarray(to_triangle(panels))), whole)
    assert trace(to_triangle(panels)) == pytest.approx(whole.trace(), rel=1e-5)
    assert_close(forms[0], (vectors[0] @ whole * vectors[0]).sum(1) / np.linalg.norm(whole))
