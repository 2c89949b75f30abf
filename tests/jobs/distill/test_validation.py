"""Standard errors by sequence, and the decision to drop a refit."""

import numpy as np
import pytest

from launcher_jobs.distill.validation import Validation
from launcher_jobs.model.standard_error import standard_error


def test_the_standard_error_is_the_spread_of_repeated_evaluations():
    generator = np.random.default_rng(0)
    counts = generator.integers(10, 400, (2000, 40))
    sums = counts * generator.normal(1, 0.3, counts.shape)
    estimates = list(map(standard_error, sums, counts))
    assert np.mean(estimates) == pytest.approx((sums.sum(1) / counts.sum(1)).std(), rel=0.05)
    assert standard_error(sums[0, :1], counts[0, :1]) is None


@pytest.mark.parametrize(
    ("changes", "is_worse"),
    [([-1] * 11 + [13], False), ([0.1, 0.2] * 6, True), ([-1] * 12, False), ([np.nan] * 12, True), ([0.1], True)],
)
def test_one_odd_row_does_not_make_a_model_clearly_worse(changes, is_worse):
    before = Validation(np.linspace(3, 9, len(changes)), np.full(len(changes), 100))
    assert before._replace(sums=before.sums + changes).is_clearly_worse(before) == is_worse
