"""Times rollouts on random weights of a real shape, beside the card's memory bandwidth and `transformers.generate`.

No answer stops early. A step's time is all the time after the prompts have been read, the head, the sampling and the
host's work included, over the number of steps. It is that of the median of three rollouts, after one that compiles.

A step's bytes are the least that it must read: each layer's weights and the head once, and the keys and values that
its rows have filled so far, averaged over the steps. The unfilled part of the caches, activations and logits do not
count. The bandwidth is that of a large elementwise operation, counting what it reads and what it writes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

# As the rules set them for a lane on Hopper.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=0")
# The peer needs some of the card too.
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")

import lalamo  # noqa: F401 (it has to come before jax)

# isort: split
import jax
import jax.numpy as jnp
import numpy as np
from shapes import random_model
from timing import seconds

from launcher.lane import Context
from launcher_jobs.model.caches import cache_shapes
from launcher_jobs.model.decoding import Slots
from launcher_jobs.model.forward import Network
from launcher_jobs.model.generation import Prompt, Rollouts, Sampling
from launcher_jobs.model.loading import load_model
from launcher_jobs.model.placement import on_devices
from launcher_jobs.runtime.compiled import size_bytes

REPEATS = 20


def bandwidth() -> float:
    array = jnp.zeros(2**22 if jax.default_backend() == "cpu" else 2**29, jnp.float32)
    increment = jax.jit(lambda array: array + 1, donate_argnums=0)

    def repeat() -> jax.Array:
        nonlocal array
        for _ in range(REPEATS):
            array = increment(array)
        return array

    return 2 * array.nbytes * REPEATS / min(seconds(repeat) for _ in range(3))


def step_bytes(network: Network, rows: int, prompt_tokens: int, tokens: int) -> tuple[int, float]:
    """Of the weights, and of the keys and values."""
    weights = size_bytes((network.blocks, network.embeddings.embedding.readout_matrix))
    return weights, rows * size_bytes(cache_shapes(network, 1)) * (prompt_tokens + tokens - 1) / 2


def time_rollout(network: Network, prompts: np.ndarray, tokens: int) -> tuple[float, float]:
    """The seconds of a whole rollout with its targets, and of the part after the prompts have been read."""
    prefill, prefill_ends = Slots.prefill, []

    def noted_prefill(slots: Slots, *arguments: Any) -> Any:
        targets = prefill(slots, *arguments)
        prefill_ends.append(time.perf_counter())
        return targets

    rollouts = Rollouts(network, len(prompts), tokens, Sampling(top_k=64, temperature=1.0, seed=0), stop_ids=())
    with mock.patch.object(Slots, "prefill", noted_prefill):
        started = time.perf_counter()
        answers = list(rollouts.answers(Prompt(*numbered) for numbered in enumerate(prompts)))
        ended = time.perf_counter()
    assert [len(answer.tokens) for answer in answers] == [tokens] * len(prompts)
    return ended - started, ended - prefill_ends[-1]


@contextmanager
def waiting_peer(python: str, model: Path, prompts: np.ndarray, tokens: int) -> Iterator[Callable[[], list[float]]]:
    """Starts the peer, which imports its libraries and waits. The function lets it run, and gives its times."""
    np.save(path := model.parent / "prompts.npy", prompts)
    command = [python, Path(__file__).parent / "peers/generate.py", model, path, str(tokens)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run() -> list[float]:
            output, _ = process.communicate("go\n")
            if process.returncode:
                sys.exit(f"transformers.generate failed with exit status {process.returncode}")
            return list(map(float, output.splitlines()[-1].split()))

        yield run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=["LLAMA_8B", "LLAMA_3B", "LLAMA_1B", "TINY"], default="LLAMA_1B")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=512, help="in a finished row, with its prompt")
    parser.add_argument("--attention", choices=["cudnn", "xla"], default="cudnn")
    parser.add_argument("--no-peer", action="store_true", help="leave transformers out")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with PyTorch; by default this one")
    options = parser.parse_args()
    shape, rows, tokens = getattr(random_model, options.shape), options.batch_size, options.tokens
    if not 0 < options.prompt_tokens < tokens:
        parser.error("--prompt-tokens must be at least 1, and less than --tokens")
    if not options.no_peer and options.peer_python == sys.executable and not find_spec("torch"):
        parser.error("this Python has no PyTorch. Give --peer-python, or --no-peer.")
    prompts = np.random.default_rng(0).integers(2, shape["vocabulary"], (rows, options.prompt_tokens), np.int32)

    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = Path(scratch, "model")
        peer = not options.no_peer and stack.enter_context(waiting_peer(options.peer_python, folder, prompts, tokens))
        random_model.write_large_model(folder, **shape)
        network = on_devices(load_model(folder), Context(output=Path(scratch), attention=options.attention))
        (first, _), *later = (time_rollout(network, prompts, tokens) for _ in range(4))
        (whole, decoding), peak = sorted(later)[1], bandwidth()
        step = decoding / (tokens - options.prompt_tokens)
        weights, cached = step_bytes(network, rows, options.prompt_tokens, tokens)
        print(
            f"{jax.devices()[0].device_kind}, jax {jax.__version__}: memory moves {peak / 1e12:.3g} TB/s\n"
            f"a decoding step at batch {rows}: {1000 * step:.2f} ms for {weights / 1e9:.3g} GB of weights and "
            f"{cached / 1e9:.3g} GB of keys and values, {(weights + cached) / step / peak:.0%} of the bandwidth\n"
            f"{rows} rollouts from {options.prompt_tokens} to {tokens} tokens: {whole:.2f} s (first {first:.1f} s)",
            flush=True,
        )
        if peer:
            first, again = peer()
            print(f"transformers.generate: {again:.2f} s (first {first:.1f} s), {again / whole:.1f} times as long")


if __name__ == "__main__":
    main()
