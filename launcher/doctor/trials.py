"""Starts JAX or PyTorch and tries each attention backend: `trials.py jax|torch gpu|cpu DTYPE`.

This script runs in the job's Python, which may be older than the launcher's and may not have the launcher installed.
"""

from __future__ import annotations

import importlib
import json
import sys
import warnings
from collections.abc import Callable
from functools import partial

SHAPE = (1, 128, 128, 64)


def report(check: str, verdict: str, detail: str) -> None:
    print("trial: " + json.dumps([check, verdict, detail]), flush=True)


def attempt(check: str, attend: Callable[[], float], dtype: str) -> None:
    """Reports whether `attend` works. It returns the mean of attention over inputs of all ones, which must be 1."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            mean = attend()
        except Exception as error:
            # PyTorch gives its reason for skipping each backend in a warning. Ignore the backends that we turned off.
            reasons = [str(each.message).partition(" (Triggered")[0] for each in caught]
            reasons = [text for text in reasons if "runtime disabled" not in text and not text.endswith("because:")]
            report(check, "no", [*reasons, *str(error).splitlines(), type(error).__name__][0][:300])
            return
    if abs(mean - 1) < 0.01:
        report(check, "ok", f"ran in {dtype}")
    else:
        report(check, "problem", f"gave {mean} where 1 is right")


def try_jax(on_gpu: bool, dtype: str) -> None:
    jax = importlib.import_module("jax")
    devices = jax.devices()
    verdict = "problem" if on_gpu and devices[0].platform == "cpu" else "ok"
    report("jax", verdict, f"starts on {len(devices)} x {devices[0].device_kind}")

    def attend(implementation: str, dtype: str) -> float:
        if implementation == "cudnn" and devices[0].platform == "cpu":
            raise RuntimeError("it needs an NVIDIA card")
        ones = jax.numpy.ones(SHAPE, dtype)
        output = jax.nn.dot_product_attention(ones, ones, ones, implementation=implementation)
        return float(output.mean(dtype="float32"))

    attempt("attention jax/xla", partial(attend, "xla", dtype), dtype)
    attempt("attention jax/cudnn", partial(attend, "cudnn", "float16"), "float16")


def try_torch(on_gpu: bool, dtype: str) -> None:
    torch = importlib.import_module("torch")
    attention = importlib.import_module("torch.nn.attention")
    kinds = [kind for kind in ("cuda", "xpu", "npu") if hasattr(torch, kind) and getattr(torch, kind).is_available()]
    if on_gpu and not kinds:
        report("torch", "problem", f"torch {torch.__version__} sees no GPU. Install a build for this card and driver.")
        return
    device = kinds[0] if on_gpu else "cpu"
    # A wheel that was not built for this card passes is_available(), and fails only when it runs a kernel.
    torch.ones(1, device=device).add(1).item()
    built = f", built for {' '.join(torch.cuda.get_arch_list())}" if device == "cuda" else ""
    report("torch", "ok", f"runs on {device}{built}")
    if device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        report("torch bfloat16", "warning", "is_bf16_supported() says True, but only by slow emulation. Use float16.")
    dtype = "float16" if dtype == "float32" else dtype

    def attend(backend: str) -> float:
        ones = torch.ones(SHAPE, dtype=getattr(torch, dtype), device=device)
        with attention.sdpa_kernel(getattr(attention.SDPBackend, backend)):
            return float(torch.nn.functional.scaled_dot_product_attention(ones, ones, ones).float().mean())

    for backend in ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"):
        attempt(f"attention torch/{backend.partition('_')[0].lower()}", partial(attend, backend), dtype)


if __name__ == "__main__":
    (try_jax if sys.argv[1] == "jax" else try_torch)(sys.argv[2] == "gpu", sys.argv[3])
