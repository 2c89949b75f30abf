"""Visiting blocks backwards with few inputs kept."""

import weakref
from functools import cache

from hypothesis import given
from hypothesis import strategies as st

from launcher_jobs.sketch.recomputing import backwards, blocks_run


class Inputs:
    def __init__(self, block):
        self.block = block


@cache
def fewest_runs(blocks, spare):
    if blocks == 1 or spare == 0:
        return 0 if blocks == 1 else float("inf")
    return min(first + fewest_runs(blocks - first, spare - 1) + fewest_runs(first, spare) for first in range(1, blocks))


@given(st.integers(0, 5), st.integers(1, 90), st.integers(1, 12))
def test_each_block_gets_its_inputs_within_the_memory_and_in_the_fewest_runs(first, count, spare):
    blocks, alive, visited = range(first, first + count), weakref.WeakSet(), []

    def advance(inputs, stretch):
        assert inputs.block == stretch.start and stretch.start not in visited
        alive.add(result := Inputs(stretch.stop))
        assert len(alive) <= spare
        return result

    for index, inputs in backwards(Inputs(first), blocks, spare, advance):
        assert inputs.block == index
        visited.append(index)
        del inputs
    assert visited == [*reversed(blocks)]
    assert blocks_run(count, spare) == fewest_runs(count, spare)
