"""The multiple-choice knapsack problem, solved by dynamic programming over the budget."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# A larger budget is counted in units of several, and each cost is rounded up to them.
_MOST_UNITS = 2**17


class Choice(NamedTuple):
    cost: int
    loss: float


def least_loss(menus: Sequence[Sequence[Choice]], budget: int) -> list[int]:
    """The index of one choice from each menu, for the least summed loss within the budget.

    Each menu must have a choice that costs nothing. Of equal losses, the one that comes first in its menu is taken.
    """
    if budget >= sum(max(cost for cost, _ in menu) for menu in menus):
        return [int(np.argmin([loss for _, loss in menu])) for menu in menus]
    unit = math.gcd(*(cost for menu in menus for cost, _ in menu))
    unit *= budget // unit // _MOST_UNITS + 1
    units, left = [[-(-cost // unit) for cost, _ in menu] for menu in menus], budget // unit
    # For each number of units, the least loss of the menus so far, and what each of them chose to reach it.
    losses, chosen = np.zeros(left + 1), []
    for menu, sizes in zip(menus, units, strict=True):
        totals = np.full((len(menu), left + 1), np.inf)
        for row, (_, loss), size in zip(totals, menu, sizes, strict=True):
            row[size:] = losses[: len(row[size:])] + loss
        losses = totals.min(0)
        chosen.append(totals.argmin(0).astype(np.uint8))
    picks = []
    for indices, sizes in zip(reversed(chosen), reversed(units), strict=True):
        picks.append(int(indices[left]))
        left -= sizes[picks[-1]]
    return picks[::-1]
