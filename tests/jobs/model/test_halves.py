"""A layer as two blocks."""

import numpy as np

from launcher_jobs.model.forward import Activations, run_block
from launcher_jobs.model.halves import adds_to_hidden, split_layer
from launcher_jobs.model.layers import linear_layers
from launcher_jobs.runtime.mesh import put_batch


def test_the_halves_make_the_layer(network):
    block = network.blocks[0]
    hidden = np.random.default_rng(0).standard_normal((2, 8, 64), np.float32)
    activations = Activations(put_batch(network.sharding, hidden, 2), {})
    mixer, mlp = split_layer(block)
    in_two = run_block(mlp, run_block(mixer, activations, None), None)
    np.testing.assert_allclose(in_two.hidden, run_block(block, activations, None).hidden, atol=1e-5)
    added = [{path[1]: adds_to_hidden(half, path) for path in linear_layers(half.module)} for half in (mixer, mlp)]
    assert [list(each.items()) for each in added] == [
        [(".qkvg_projection", False), (".out_projection", True)],
        [(".up_projection", False), (".down_projection", True)],
    ]
