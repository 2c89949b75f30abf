"""Device arrays on disk."""

import jax
import numpy as np

from launcher_jobs.runtime.mesh import put_batch
from launcher_jobs.runtime.spill import Spill


def test_a_spill_gives_back_what_it_got_and_leaves_no_file(network, tmp_path):
    trees = [
        {"a": put_batch(network.sharding, np.arange(size * 2).reshape(2, size).astype(dtype), 2), "b": None}
        for size, dtype in ((3, jax.numpy.bfloat16), (5, np.int32), (1, np.float32))
    ]
    spill = Spill(tmp_path)
    for tree in trees:
        spill.append(tree)
    for _ in range(2):
        assert [(each["a"].tolist(), jax.typeof(each["a"])) for each in spill] == [
            (each["a"].tolist(), jax.typeof(each["a"])) for each in trees
        ]
    assert not list(tmp_path.iterdir())
