"""The balanced sketch of docs/lanes.md, one sequence at a time and in float64."""

import numpy as np


def balanced_factors(inputs, gradients, shared_by=None):
    """One sequence's two factors, from the rows of its counted tokens.

    For an expert, `shared_by` has the inputs and the gradients of all the experts, over which a channel is measured.
    """
    sides = [np.asarray(side, np.float64) for side in (inputs, gradients)]
    if not len(inputs):
        return [np.zeros((side.shape[1],) * 2) for side in sides]
    sizes = []
    for side, every in zip(sides, shared_by or sides, strict=True):
        channels = (np.asarray(every, np.float64) ** 2).sum(0)
        sizes.append((side**2 / (channels + 0.01 * channels.mean())).mean(1))
    weights, products = np.sqrt(sizes[1] / sizes[0]), sizes[0] * sizes[1]
    of_inputs, of_outputs = sides[0].T * weights @ sides[0], sides[1].T / weights @ sides[1]
    effective_tokens = np.sqrt(products).sum() ** 2 / products.sum()
    return [of_inputs * of_outputs.trace() / effective_tokens, of_outputs * of_inputs.trace() / effective_tokens]
