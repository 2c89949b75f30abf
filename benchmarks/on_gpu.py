"""Checks on a real NVIDIA card, of capability 9.0 or more, what CI can only check on CPU. Needs PyTorch and Triton.

It runs itself as an unchanged program under `launch exec`, and exits with 1 if anything is not as it should be.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

LAUNCH = [sys.executable, "-P", "-m", "launcher"]
SETTINGS = {
    "matmul_tf32": True,
    "cudnn_tf32": False,
    "fp16_reduction": False,
    "bf16_reduction": False,
    "math_attention_reduction": True,
    "blas": "cublaslt",
    "linalg": "magma",
    "cufft_plan_cache_size": 7,
    "flash_attention": False,
    "memory_efficient_attention": False,
    "math_attention": True,
    "cudnn_attention": False,
}


def print_torch_settings() -> None:
    import torch

    assert not torch.cuda.is_initialized()
    cuda = torch.backends.cuda
    values = (
        cuda.matmul.allow_tf32,
        torch.backends.cudnn.allow_tf32,
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        cuda.fp16_bf16_reduction_math_sdp_allowed(),
        cuda.preferred_blas_library().name.lower(),
        cuda.preferred_linalg_library().name.lower(),
        cuda.cufft_plan_cache.max_size,
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
    )
    print(json.dumps(dict(zip(SETTINGS, values, strict=True))))


def run_tma_kernel() -> None:
    global tl
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def double(source, target):  # noqa: ANN001, ANN202 (Triton reads annotations as its own types)
        reader = tl.make_tensor_descriptor(source, [64, 64], [64, 1], [64, 64])
        writer = tl.make_tensor_descriptor(target, [64, 64], [64, 1], [64, 64])
        writer.store([0, 0], reader.load([0, 0]) * 2)

    source, target = torch.randn(2, 64, 64, device="cuda")
    compiled = ThreadPoolExecutor().submit(double[(1,)], source, target).result()
    print(torch.equal(target, source * 2) and "cp.async.bulk.tensor" in compiled.asm["ptx"])


def launch(*arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([*LAUNCH, *arguments], env=os.environ | variables, capture_output=True, text=True)


def main() -> None:
    failures = []

    def expect(what: str, holds: object, result: subprocess.CompletedProcess[str]) -> None:
        print(f"{'ok    ' if holds else 'FAILED'} {what}")
        if not holds:
            failures.append(what)
            print(result.stdout, result.stderr[-2000:])

    by_smi = launch("devices", "--json", LAUNCH_NVML="0")
    by_nvml = launch("devices", "--json", PATH="")
    expect("NVML and nvidia-smi agree", '"nvidia"' in by_smi.stdout and by_smi.stdout == by_nvml.stdout, by_nvml)
    doctor = launch("doctor", "--python", sys.executable)
    expect("doctor finds no problem", doctor.returncode == 0, doctor)

    itself = ["--", sys.executable, __file__]
    result = launch("exec", "--set", f"rewrites.torch={json.dumps(SETTINGS)}", *itself, "settings")
    expect("PyTorch has every setting", result.stdout.strip() == json.dumps(SETTINGS), result)
    result = launch("exec", *itself, "tma", FLA_USE_TMA="1")
    expect("a TMA kernel runs in a new thread", result.stdout.strip() == "True", result)
    result = launch("exec", "--disable", "triton-allocator", *itself, "tma", FLA_USE_TMA="1")
    expect("and fails without the rule", "no allocator was set" in result.stderr, result)
    on_device = "import jax; print(jax.numpy.ones(1).device.platform)"
    result = launch("exec", "--gpu", "t4", "--", sys.executable, "-c", on_device)
    expect("JAX verifies a T4's flags on this card", result.stdout.strip() == "gpu", result)
    print(doctor.stdout)
    sys.exit(bool(failures))


if __name__ == "__main__":
    {"settings": print_torch_settings, "tma": run_tma_kernel, "": main}["".join(sys.argv[1:])]()
