from itertools import product

import numpy as np
import pytest

from launcher_jobs.quant.knapsack import Choice, least_loss


def totals(menus, picks):
    return Choice(*map(sum, zip(*(menu[pick] for menu, pick in zip(menus, picks, strict=True)), strict=True)))


# With the larger costs, the budget is counted in coarser units, and each menu may waste one.
@pytest.mark.parametrize(("largest", "waste"), [(20, 0), (10**12, 1e-4)])
def test_no_other_choice_within_the_budget_has_less_loss(largest, waste):
    random = np.random.default_rng(0)
    for _ in range(40):
        costs = [[0, *random.integers(largest, size=random.integers(4)).tolist()] for _ in range(4)]
        menus = [[Choice(cost, random.random()) for cost in random.permutation(each).tolist()] for each in costs]
        budget = int(random.integers(3 * largest))
        every = [totals(menus, picks) for picks in product(*(range(len(menu)) for menu in menus))]
        cost, loss = totals(menus, least_loss(menus, budget))
        assert cost <= budget and loss <= min(each.loss for each in every if each.cost <= (1 - waste) * budget)
