"""PyTorch's backend settings. None of them starts CUDA, so the program can still fork or choose its card."""

from __future__ import annotations

from functools import partial
from operator import attrgetter
from types import ModuleType

from .patching import Patches

TESTED_WITH = "2.11 and 2.13"

# Rewrites that set an attribute, with its path under torch.backends.
_ATTRIBUTES = {
    "matmul_tf32": "cuda.matmul.allow_tf32",
    "cudnn_tf32": "cudnn.allow_tf32",
    "fp16_reduction": "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "bf16_reduction": "cuda.matmul.allow_bf16_reduced_precision_reduction",
}
# Rewrites that call a function, with its name in torch.backends.cuda.
_FUNCTIONS = {
    "math_attention_reduction": "allow_fp16_bf16_reduction_math_sdp",
    "blas": "preferred_blas_library",
    "linalg": "preferred_linalg_library",
    "flash_attention": "enable_flash_sdp",
    "memory_efficient_attention": "enable_mem_efficient_sdp",
    "math_attention": "enable_math_sdp",
    "cudnn_attention": "enable_cudnn_sdp",
}


def _apply(name: str, value: object, torch: ModuleType) -> None:
    if name in _FUNCTIONS:
        getattr(torch.backends.cuda, _FUNCTIONS[name])(value)
    elif name in _ATTRIBUTES:
        # Read it first, so that a setting which this version lacks raises. Assigning would just create it.
        attrgetter(_ATTRIBUTES[name])(torch.backends)
        owner, _, attribute = _ATTRIBUTES[name].rpartition(".")
        setattr(attrgetter(owner)(torch.backends), attribute, value)
    elif name == "memory_fraction":
        # This and the next wait until the program starts CUDA. A task with a share has one card.
        torch.cuda._lazy_call(partial(torch.cuda.set_per_process_memory_fraction, value, 0))
    else:
        # The one rewrite left is cufft_plan_cache_size.
        caches = torch.backends.cuda.cufft_plan_cache

        def set_cache_sizes() -> None:
            for index in range(torch.cuda.device_count()):
                caches[index].max_size = value

        torch.cuda._lazy_call(set_cache_sizes)


def patches(rewrites: dict[str, object], checks: dict[str, object]) -> Patches:
    names = {key: key.partition(".")[2] for key in rewrites if key.startswith("torch.")}
    return {"torch": [(key, partial(_apply, name, rewrites[key])) for key, name in names.items()]} if names else {}
