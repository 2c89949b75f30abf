"""Visiting a model's blocks from the last to the first, while keeping the inputs of only a few.

The other inputs are computed again from the nearest that was kept. The schedule is Griewank's binomial checkpointing,
which runs the fewest blocks for a given number of kept inputs.
"""

from collections.abc import Callable, Iterator
from itertools import count
from math import comb


def backwards[Inputs](
    inputs: Inputs, blocks: range, spare: int, advance: Callable[[Inputs, range], Inputs]
) -> Iterator[tuple[int, Inputs]]:
    """Yields the index and the inputs of each of `blocks`, last first, given the `inputs` of the first.

    `advance` runs a range of blocks. At most `spare` of its results are needed at one time, and that must be at least
    one. Inputs are not used again once they have been yielded.
    """
    while len(blocks) > 1:
        split = _first_stretch(len(blocks), spare)
        yield from backwards(advance(inputs, blocks[:split]), blocks[split:], spare - 1, advance)
        blocks = blocks[:split]
    yield blocks.start, inputs


def _first_stretch(blocks: int, spare: int) -> int:
    """How many blocks to run before the next inputs that are kept."""

    def reach(kept: int, runs: int) -> int:
        """The most blocks that can be visited if none is run more than `runs` times."""
        return comb(kept + runs, kept) if runs >= 0 else 0

    runs = next(runs for runs in count(1) if reach(spare, runs) >= blocks)
    return max(1, reach(spare, runs - 2), blocks - reach(spare - 1, runs))


def blocks_run(blocks: int, spare: int) -> int:
    """How many times `backwards` runs a block, in all."""
    stretches: list[range] = []
    for _ in backwards(None, range(blocks), spare, lambda _, stretch: stretches.append(stretch)):
        pass
    return sum(map(len, stretches))
