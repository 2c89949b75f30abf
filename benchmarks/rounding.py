"""Rounds one matrix with both YAQA factors, by our sweep and by lalamo's, and prints the time and objective of each.

Both get the same float32 weights and factors, for int4 in groups of 32. The time is a second call's, and includes the
two factorizations. The objective is trace(D H_I D^T H_O) for the error D, over that of rounding to nearest.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import lalamo  # noqa: F401 (it has to come before jax)

# isort: split
import jax
import jax.numpy as jnp
from lalamo.compressed.int import IntSpec
from lalamo.compressed.utils.yaqa import yaqa_round_blockwise
from lalamo.preconditioner import Preconditioner
from lalamo.utils.sharding import ShardingConfig

from launcher.cli.text import table
from launcher_jobs.core.grid import Grid, round_to_nearest
from launcher_jobs.core.rounding import feedback_matrix, round_with_feedback

GRID = Grid(scale_dtype="float32")


def random_factor(key: jax.Array, size: int) -> jax.Array:
    samples = jax.random.normal(key, (size, size)) * jnp.geomspace(1, 0.01, size)
    factor = samples @ samples.T
    return factor / jnp.diagonal(factor).mean() + 0.01 * jnp.eye(size)


def timed(function: Callable[[], jax.Array]) -> tuple[float, jax.Array]:
    function().block_until_ready()
    started = time.perf_counter()
    result = function().block_until_ready()
    return time.perf_counter() - started, result


def compare(outputs: int, inputs: int, sharding: ShardingConfig) -> tuple[object, ...]:
    keys = jax.random.split(jax.random.key(0), 3)
    weights = jax.random.normal(keys[0], (outputs, inputs))
    input_factor, output_factor = random_factor(keys[1], inputs), random_factor(keys[2], outputs)
    preconditioner = Preconditioner.init(input_factor, output_factor)

    def ours() -> jax.Array:
        input_feedback = feedback_matrix(input_factor, 0.0, block_size=GRID.group_size).between
        output_feedback = feedback_matrix(output_factor, 0.0, block_size=1).between
        return round_with_feedback(weights, input_feedback, output_feedback, grid=GRID).values()

    # Called bare, lalamo's function compiles its loops again each time.
    compiled = jax.jit(partial(yaqa_round_blockwise, spec=IntSpec(4, 32), sharding_config=sharding))

    def theirs() -> jax.Array:
        return compiled(weights, preconditioner)

    def objective(rounded: jax.Array) -> float:
        error = weights - rounded.reshape(weights.shape)
        return float(jnp.sum(output_factor @ error @ input_factor * error))

    nearest = objective(round_to_nearest(weights, grid=GRID).values())
    (our_seconds, our_result), (their_seconds, their_result) = timed(ours), timed(theirs)
    objectives = objective(their_result) / nearest, objective(our_result) / nearest
    return f"{outputs} x {inputs}", their_seconds, our_seconds, their_seconds / our_seconds, *objectives


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["576x1536"], metavar="OUTPUTSxINPUTS")
    shapes = [tuple(map(int, shape.split("x"))) for shape in parser.parse_args().shapes]
    sharding = ShardingConfig.replicated(jax.devices()[:1])
    with jax.set_mesh(sharding.mesh):
        rows = [compare(outputs, inputs, sharding) for outputs, inputs in shapes]
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
    print(table(("shape", "lalamo s", "ours s", "ratio", "lalamo objective", "our objective"), rows))


if __name__ == "__main__":
    main()
