"""Fitting one matrix to the teacher."""

import numpy as np
import pytest
from random_model import TINY

from launcher_jobs.distill.moments import Moments, Recording, add_moments, empty_moments
from launcher_jobs.distill.regression import fit_matrix
from launcher_jobs.sketch.fisher import Factors
from launcher_jobs.sketch.symmetric import from_panels

DOWN = (".mlp", ".down_projection", ".weights")


def moments_of(inputs, errors, tokens=1e12):
    return Moments((inputs.T @ inputs,), inputs.T @ errors, np.float32(tokens))


@pytest.mark.parametrize("fits_hidden", [True, False])
@pytest.mark.parametrize(("held_out", "kept"), [(1, 1), (0.5, 0.5), (3, 1), (-1, 0)])
def test_a_change_is_kept_as_far_as_held_out_tokens_bear_it_out(fits_hidden, held_out, kept):
    random = np.random.default_rng(0).standard_normal
    start, change = random((6, 8), np.float32), random((8, 6 if fits_hidden else 8), np.float32)
    first, second = random((2, 100, 8), np.float32)
    moments = moments_of(first, first @ change), moments_of(second, held_out * second @ change)
    fitted, _ = fit_matrix(start, *moments, Factors(None), fits_hidden=fits_hidden)
    expected = second @ start.T + kept * (second @ change if fits_hidden else second @ change @ start.T)
    np.testing.assert_allclose(second @ fitted.T, expected, atol=1e-3)


def test_a_matrix_that_saw_no_token_stays_as_it_is():
    nothing = moments_of(np.zeros((1, 8), np.float32), np.zeros((1, 8), np.float32), 0)
    fitted, factor = fit_matrix(np.ones((6, 8), np.float32), nothing, nothing, Factors(None), fits_hidden=False)
    assert (np.asarray(fitted) == 1).all() and np.isfinite(factor).all()


def test_padding_and_tokens_that_one_model_routed_elsewhere_count_for_nothing(network):
    teacher, student = np.random.default_rng(0).standard_normal((2, 2, 6, TINY["mlp"]), np.float32)
    teacher[0, 0] = student[0, 1] = 0
    empty = empty_moments(network.blocks[0], path=DOWN, fits_hidden=False)
    moments = add_moments(empty, Recording(teacher, None), Recording(student, None), np.int32([6, 0]))
    wanted, given = teacher[0, 2:5], student[0, 2:5]
    weighted = given / np.square(wanted).mean(-1, keepdims=True)
    assert moments.tokens == 3
    np.testing.assert_allclose(from_panels(moments.inputs), weighted.T @ given, atol=1e-4)
    np.testing.assert_allclose(moments.errors, weighted.T @ (wanted - given), atol=1e-4)
