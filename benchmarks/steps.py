"""Times steps of calibration and QAD, and a refit, on random weights of Llama-3.2-1B's shape, beside a matrix product.

Useful work is what the maths needs: nothing computed twice counts, nor the masked half of attention, nor the upper half
of a symmetric product, nor the optimizer.
"""

import argparse
import math
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

# As the triton-gemm rule sets it for a lane.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false")

import lalamo  # noqa: F401 (it has to come before jax)

# isort: split
import jax
import numpy as np
from shapes import deepened, random_model
from timing import profile, seconds

from launcher.lane import Context
from launcher_jobs.data.dataset import Dataset, shard_path, write_record, write_shard
from launcher_jobs.distill import refitter, solving, streams, trainer, updates
from launcher_jobs.distill.master_weights import Rates
from launcher_jobs.distill.refitted import Refitted
from launcher_jobs.distill.starts import stored_starts
from launcher_jobs.lanes.quantize.lane import LANE as QUANTIZE
from launcher_jobs.model import forward
from launcher_jobs.model.layers import linear_layers
from launcher_jobs.model.loading import load_model
from launcher_jobs.model.placement import on_devices
from launcher_jobs.model.sequences import Sequences
from launcher_jobs.model.targets import teacher_targets
from launcher_jobs.quant import quantizer
from launcher_jobs.runtime.mesh import to_host
from launcher_jobs.sketch import calibrator, fisher
from launcher_jobs.sketch.fisher import Pass
from launcher_jobs.sketch.recipe import Recipe

MATMUL_SIZE = 8192
REPEATS = 3


def useful_flops(model: Any, tokens: int) -> tuple[float, float]:
    """For one sequence: of calibration, and of QAD."""
    shapes = [matrix.shape for matrix in linear_layers(model.decoder).values()]
    embedding, layers = model.decoder.embedding, len(model.decoder.transformer.layers)
    linear = tokens * sum(m * n for m, n in shapes)
    shared = 2 * tokens * embedding.vocab_size * embedding.model_dim + 3 * layers * tokens**2 * embedding.model_dim
    sketch = sum(
        min(tokens * (1.5 * tokens * (m + n) + (m * m + n * n) / 2), m * n * (tokens + (m + n) / 2)) for m, n in shapes
    )
    return 2 * (2 * linear + shared + sketch), 2 * (3 * linear + shared)


def matmul_rate(size: int) -> float:
    matrix = jax.random.normal(jax.random.key(0), (size, size), forward.activation_dtype())
    square = jax.jit(lambda matrix: matrix @ matrix)
    return 10 * 2 * size**3 / min(seconds(lambda: [square(matrix) for _ in range(10)]) for _ in range(REPEATS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=["LLAMA_1B", "SMOLLM2_135M", "TINY"], default="LLAMA_1B")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--microbatch-size", type=int, default=4)
    parser.add_argument("--attention", choices=["cudnn", "xla"], default="cudnn")
    parser.add_argument("--kernels", choices=["pallas", "xla"], default="pallas")
    parser.add_argument("--refit-samples", type=int, default=64)
    options = parser.parse_args()
    shape, tokens = getattr(random_model, options.shape), options.tokens
    peak = matmul_rate(MATMUL_SIZE if jax.default_backend() != "cpu" else MATMUL_SIZE // 8)
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}: a large product runs at {peak / 1e12:.3g} TFLOP/s")

    def report(name: str, step: Callable[[], Any], flops: float) -> None:
        first, taken = seconds(step), min(seconds(step) for _ in range(REPEATS))
        memory = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0) / 2**30
        print(
            f"{name}: {taken:.3f} s a step (first {first:.1f} s), {flops / taken / 1e12:.3g} TFLOP/s, "
            f"{flops / taken / peak:.0%} of the product's; peak so far {memory:.1f} GiB"
        )
        with profile(forward, calibrator, fisher, trainer, updates):
            step()

    with tempfile.TemporaryDirectory() as scratch:
        memory_bytes = (jax.devices()[0].memory_stats() or {}).get("bytes_limit")
        context = Context(output=Path(scratch), attention=options.attention, memory_bytes=memory_bytes)
        folder = random_model.write_random_model(context.output / "original", **shape | {"layers": 1})
        QUANTIZE.run(QUANTIZE.prepare(QUANTIZE.settings(model=folder)), context)
        model, student = (deepened(load_model(source), shape["layers"]) for source in (folder, context.output))
        calibration_flops, training_flops = useful_flops(model, tokens)

        def rows(count: int) -> Sequences:
            ids = np.random.default_rng(0).integers(shape["vocabulary"], size=(count, tokens), dtype=np.int32)
            return Sequences(ids, *(np.full(count, value, np.int32) for value in (tokens, 1, 0)))

        network, size = on_devices(model, context), options.microbatch_size
        sketch = calibrator.Calibrator(network, range(shape["layers"]), Recipe.of({}))
        batch = rows(size)
        report("calibration", lambda: sketch.add(Pass.GRADIENTS, batch, range(size), size), size * calibration_flops)
        targets = teacher_targets(network, batch, size, 64)
        for first in range(0, options.batch_size, size):
            write_shard(shard_path(context.output, first), batch, targets)
        write_record(context.output, "")
        factors = {path: each for part in sketch.finish(size) for path, each in to_host(part).items()}
        network.blocks[:] = []

        rates, dataset = Rates(1e-3, 3e-4, 1e-3, 3e-4), Dataset(context.output)
        starts, samples = stored_starts(student.decoder), np.arange(options.batch_size)
        training = trainer.Trainer(student, starts, context, rates, size, 0)
        training.start(starts)
        losses: list[float] = []
        report("QAD", lambda: losses.append(training.update(dataset, samples, rates)), len(samples) * training_flops)
        print("    KL at each step:", *(f"{loss:.4g}" for loss in losses))

        training.clear()
        method = quantizer.Method(0.03, 1.0, 16, reorder=True, kernels=options.kernels)
        rows_to_fit = (dataset, np.arange(options.refit_samples) % len(samples)), (dataset, range(size))

        def refit() -> None:
            with tempfile.TemporaryDirectory() as output:
                refit_context = replace(context, output=Path(output))
                done = Refitted(starts, math.inf, refit_context)
                fitter = refitter.Refitter(training.network, model, starts, factors, method, refit_context)
                fitter.run(*rows_to_fit, size, done)
                done.save()

        print(f"refit on {options.refit_samples} sequences: {seconds(refit):.0f} s with compilation")
        with profile(refitter, solving, streams, quantizer):
            print(f"    and then {seconds(refit):.0f} s")


if __name__ == "__main__":
    main()
