"""Rounds all the matrices of a Llama-3.2-1B shape with both YAQA factors, by our sweep and by lalamo's.

Both get the same float32 weights and factors, already on the device, for int4 in groups of 32. Times are warm, and
include the factorizations. lalamo takes one matrix at a time, so one of each shape is timed and counted once for each
layer. The objective is trace(D H_I D^T H_O) for the error D, over that of rounding to nearest.
"""

import argparse
from functools import partial

import lalamo  # noqa: F401 (it has to come before jax)

# isort: split
import jax
import jax.numpy as jnp
import numpy as np
from lalamo.compressed.int import IntSpec
from lalamo.compressed.utils.yaqa import yaqa_round_blockwise
from lalamo.preconditioner import Preconditioner
from lalamo.utils.sharding import ShardingConfig
from timing import profile, seconds

from launcher.cli.render.text import table
from launcher_jobs.formats import NumberFormat
from launcher_jobs.lanes.quantize.settings import Settings
from launcher_jobs.quant import quantizer
from launcher_jobs.quant.batching import batch_size_for
from launcher_jobs.quant.packing import rotation_signs
from launcher_jobs.quant.quantizer import Matrix, Method, quantize_batch, working_bytes
from launcher_jobs.quant.rotation import Signs, unrotate
from launcher_jobs.runtime.mesh import on_device
from launcher_jobs.sketch.fisher import Factors
from launcher_jobs.sketch.symmetric import to_triangle

DEFAULTS = Settings(model="")


@partial(jax.jit, static_argnames="size")
def random_factor(key: jax.Array, size: int) -> jax.Array:
    samples = jax.random.normal(key, (size, size)) * jnp.geomspace(1, 0.01, size)
    factor = samples @ samples.T
    return factor / jnp.diagonal(factor).mean() + 0.01 * jnp.eye(size)


def compare(outputs: int, inputs: int, options: argparse.Namespace) -> list[float]:
    """Seconds and then objectives, of lalamo, of the same algorithm here, and of our defaults."""
    keys = jax.random.split(jax.random.key(0), 3)
    weights = jax.random.normal(keys[0], (outputs, inputs))
    factors = random_factor(keys[1], inputs), random_factor(keys[2], outputs)
    triangles = Factors(*(jnp.asarray(to_triangle((factor,))) for factor in factors))
    matrices = [Matrix("a matrix", weights, triangles)] * options.layers
    size = batch_size_for(len(matrices), working_bytes(outputs, inputs, has_output_factor=True))

    def objective(rounded: np.ndarray) -> float:
        error = np.asarray(weights) - np.asarray(rounded).reshape(weights.shape)
        return float(jnp.sum(factors[1] @ error @ factors[0] * error))

    def ours(signs: Signs, format: NumberFormat, method: Method) -> tuple[float, float]:
        def rounded(count: int) -> list:
            batches = (matrices[first : min(count, first + size)] for first in range(0, count, size))
            return [quantize_batch(batch, size, signs, format, method, print) for batch in batches]

        with on_device(jax.devices()[0]):
            values = rounded(min(2, size))[0][0].values().reshape(weights.shape)
            taken = seconds(partial(rounded, len(matrices)))
            if options.profile:
                with profile(quantizer):
                    rounded(len(matrices))
        return taken, objective(unrotate(values, signs))

    def theirs() -> tuple[float, float]:
        sharding, results = ShardingConfig.replicated(jax.devices()[:1]), []
        with jax.set_mesh(sharding.mesh):
            given = jax.device_put((weights, Preconditioner(*triangles)), sharding.make_sharding(()))
            # Called bare, lalamo's function compiles its loops again each time.
            step = jax.jit(partial(yaqa_round_blockwise, spec=IntSpec(4, 32), sharding_config=sharding))
            compiled = step.lower(*given).compile()
            taken = seconds(lambda: results.append(compiled(*given)) or results)
        return taken * len(matrices), objective(results[0])

    plain, exact = Signs(None, None), NumberFormat(scale_dtype="float32")
    best = Method(0.0, 0.0, DEFAULTS.candidates, DEFAULTS.reorder, options.kernels)
    results = [
        (np.nan, np.nan) if options.alone else theirs(),
        ours(plain, exact, Method(0.0, 0.0)),
        ours(rotation_signs(outputs, inputs, hadamard=True), NumberFormat(), best),
    ]
    nearest = objective(quantizer.round_to_nearest(weights, plain, format=exact).values())
    row = [taken for taken, _ in results] + [value / nearest for _, value in results]
    print(f"{outputs} x {inputs}, {size} at once:", *(f"{value:.4g}" for value in row))
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    llama = ["3072x2048", "2048x2048", "16384x2048", "2048x8192"]
    parser.add_argument("shapes", nargs="*", default=llama, metavar="OUTPUTSxINPUTS")
    parser.add_argument("--layers", type=int, default=16, help="matrices of each shape")
    parser.add_argument("--kernels", choices=["pallas", "xla"], default="pallas", help="pallas needs a Hopper card")
    parser.add_argument("--alone", action="store_true", help="leave lalamo out")
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    rows = [(shape, *compare(*map(int, shape.split("x")), options)) for shape in options.shapes]
    theirs, same, defaults = (sum(row[column] for row in rows) for column in (1, 2, 3))
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
    headings = [f"{who} {what}" for what in ("s", "objective") for who in ("lalamo", "same", "defaults")]
    print(table(("shape", *headings), [*rows, ("all", theirs, same, defaults, None, None, None)]))
    print(f"{theirs / same:.0f}x with the same algorithm, and {theirs / defaults:.0f}x with the defaults")


if __name__ == "__main__":
    main()
