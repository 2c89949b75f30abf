"""Keeping device arrays for later."""

import jax
import numpy as np
import pytest

from launcher.child.rehearsal import MeasuringRehearsal
from launcher.lane import Context
from launcher_jobs.runtime.compiled import rehearsing
from launcher_jobs.runtime.mesh import device_sharding, put_batch, put_replicated
from launcher_jobs.runtime.spill import Spill


def described(trees):
    return [[(leaf.tolist(), jax.typeof(leaf)) for leaf in jax.tree.leaves(tree)] for tree in trees]


@pytest.mark.parametrize("on_devices", [False, True])
def test_a_spill_gives_back_what_it_got_and_leaves_no_file(tmp_path, on_devices):
    sharding = device_sharding("data")
    trees = [
        {
            "a": put_batch(sharding, np.arange(size * 2).reshape(2, size).astype(dtype), 8),
            "b": None,
            "c": put_replicated(sharding, np.array(size, dtype)),
        }
        for size, dtype in ((3, jax.numpy.bfloat16), (5, np.int32), (1, np.float32))
    ]
    spill = Spill(tmp_path, on_devices)
    for tree in trees[:2]:
        spill.append(tree)
    assert described([next(iter(spill))]) == described(trees[:1])
    spill.append(trees[2])
    first, second = zip(*zip(spill, spill, strict=True), strict=True)
    assert len(spill) == 3 and described(first) == described(second) == described(trees)
    assert described(spill.drain()) == described(trees) and len(spill) == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("on_devices", "items"), [(False, 3), (True, 10)])
def test_a_rehearsal_counts_the_items_that_are_on_the_devices(tmp_path, on_devices, items):
    context, devices = Context(output=tmp_path), lambda: jax.devices()[:1]
    rehearsal = MeasuringRehearsal(context, devices, lambda _: None, compiles=False, has_devices=True)
    with rehearsing(rehearsal):
        spill = Spill(tmp_path, on_devices)
        for _ in range(10):
            spill.append(put_replicated(device_sharding("data"), np.zeros(100, np.uint8)))
        for item in spill:
            assert item.shape == (100,)
    assert rehearsal.peak_bytes == 100 * items
