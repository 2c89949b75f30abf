"""Recognizes known errors in a job's log, and gives the cause and the fix of each."""

import re
from bisect import bisect_left
from collections.abc import Sequence

from ..base.frozen import frozen


@frozen
class Diagnosis:
    id: str
    why: str
    fix: str


OUT_OF_MEMORY = Diagnosis(
    "out-of-memory",
    "The device ran out of memory.",
    "Use a smaller batch, more cards with --parallel tensor, or a larger card. If another process shares the card, "
    "lower XLA_PYTHON_CLIENT_MEM_FRACTION.",
)
OUT_OF_HOST_MEMORY = Diagnosis(
    "out-of-host-memory", "The host ran out of memory.", "Raise resources.memory, or use a smaller batch."
)
DISK_FULL = Diagnosis(
    "disk-full", "The disk is full.", "Free some space, as with `launch gc`, and then run `launch resume`."
)
NO_INODES = Diagnosis(
    "disk-full",
    "The disk is full: it has no inodes left for new files.",
    "Remove some files, as with `launch gc`, and then run `launch resume`.",
)
OVER_QUOTA = Diagnosis(
    "disk-full",
    "Your quota on the disk is full.",
    "Free some space, as with `launch gc`, or have the quota raised. Then run `launch resume`.",
)

# Keyed by regular expression. Of two that match in one line the first wins, so list the more specific one first.
KNOWN: dict[str, Diagnosis] = {
    r"launch: error: cannot apply": Diagnosis(
        "rewrite",
        "A rewrite's target is missing in the installed library.",
        "Install the version that the message names, or put the rule in rules.disable.",
    ),
    r"No space left on device": DISK_FULL,
    r"Disk quota exceeded": OVER_QUOTA,
    r"ALG_DOT_BF16_BF16_F32": Diagnosis(
        "bf16-algorithm",
        "The card has no bfloat16 matmul.",
        "Use float32 activations. The rule activations does that for lalamo; changing attention does not help.",
    ),
    r"Length of device assignment \d+ is not equal to the size of the mesh": Diagnosis(
        "mesh",
        "A jit over several devices ran outside its mesh.",
        "Leave the rule mesh on. A mesh that lalamo did not build needs `with jax.set_mesh(mesh):`.",
    ),
    r"Triton support is only enabled for Ampere": Diagnosis(
        "pallas-triton",
        "Pallas's Triton kernels need capability 8.0.",
        "Use XLA's attention and matmuls on this card.",
    ),
    r"Unknown flags? in XLA_FLAGS|Flag parsing failed|Illegal value for --xla|xla: Unknown command line": Diagnosis(
        "xla-flag",
        "This jaxlib rejects one of XLA_FLAGS.",
        "Remove the flag. --xla_gpu_graph_level=0 has become --xla_gpu_enable_command_buffer= (empty).",
    ),
    r"CUDA driver version is insufficient|NVIDIA driver on your system is too old": Diagnosis(
        "old-driver",
        "The driver is older than the CUDA wheels.",
        "CUDA 13 needs driver 580, and CUDA 12 needs 525. Install older wheels, or update the driver.",
    ),
    r"Unable to load cu\w+\. Is it installed|Outdated cu\w+ installation found": Diagnosis(
        "library-path",
        "A CUDA library is missing, or a system copy hides the wheel's.",
        "Take the toolkit, cuDNN and NCCL off LD_LIBRARY_PATH, or unload their modules. See `launch doctor`.",
    ),
    r"XLA_CLIENT_MEM_FRACTION is specified together": Diagnosis(
        "memory-fraction", "The memory fraction is set under both its names.", "Unset XLA_CLIENT_MEM_FRACTION."
    ),
    r"CUDA async allocator requires CUDA": Diagnosis(
        "rocm-allocator", "ROCm has no cuda_async allocator.", "Set XLA_PYTHON_CLIENT_ALLOCATOR=default."
    ),
    r"No HIP GPUs are available": Diagnosis(
        "rocm-masks",
        "A second mask may index what ROCR_VISIBLE_DEVICES left.",
        "Unset HIP_VISIBLE_DEVICES and CUDA_VISIBLE_DEVICES, or number them from 0.",
    ),
    r"Value 'sm_\w+' is not defined for option 'gpu-name'": Diagnosis(
        "triton-ptxas", "The ptxas in use does not know this card.", "Set TRITON_PTXAS_PATH to a CUDA 13 ptxas."
    ),
    r"ptxas too old|ptxas does not support CC": Diagnosis(
        "old-ptxas", "ptxas is older than the card.", "Upgrade the CUDA wheels, or put a newer ptxas first on PATH."
    ),
    r"Compute capability 10\.3 requires cuDNN": Diagnosis(
        "old-cudnn", "cuDNN is too old for attention on this card.", "Install cuDNN 9.11, or use XLA attention."
    ),
    r"CUDNN_STATUS_EXECUTION_FAILED_CUDART|unknown cudnn status: 5003": Diagnosis(
        "volta-cudnn", "cuDNN 9.11 and later cannot run on Volta.", "On a V100, install 'nvidia-cudnn-cu12<9.11'."
    ),
    r"(?s)Autotuning failed for HLO.*DEVICE_TYPE_INVALID": Diagnosis(
        "autotuning",
        "XLA's autotuner does not know this card.",
        "Add --xla_gpu_autotune_level=0 to XLA_FLAGS, and check the results, which it can change.",
    ),
    r"gemm_fusion_autotuning_results": Diagnosis(
        "shard-autotuning",
        "The processes could not share autotuning results.",
        "Add --xla_gpu_shard_autotuning=false to XLA_FLAGS.",
    ),
    r"Failed to bind NVLink SHARP": Diagnosis(
        "nvls", "The node's Fabric Manager is faulty.", "Set NCCL_NVLS_ENABLE=0, and report the node."
    ),
    r"STREAM_CAPTURE_INVALIDATED|(?i:graph).*CUDA_ERROR_INVALID_VALUE": Diagnosis(
        "cuda-graphs", "Capturing a CUDA graph failed.", "Add --xla_gpu_enable_command_buffer= (empty) to XLA_FLAGS."
    ),
    r"invalid device ordinal": Diagnosis(
        "device-ordinal",
        "The program asked for a card that it cannot see.",
        "Number cards from 0 in each process. For jax.distributed, set JAX_LOCAL_DEVICE_IDS.",
    ),
    r"no allocator was set": Diagnosis(
        "triton-allocator", "A Triton kernel needs scratch memory.", "Set rewrites.triton.allocator=true."
    ),
    r"(?s)triton.*IndexError: map::at": Diagnosis(
        "tf32", "Triton may have used TF32 on a card without it.", "Set TRITON_F32_DEFAULT=ieee."
    ),
    r"out of resource: shared memory": Diagnosis(
        "shared-memory",
        "A Triton kernel was tuned for a card with more shared memory.",
        "Use smaller blocks or fewer stages, or set resources.shared_memory so that such a card is refused.",
    ),
    r"no kernel image is available": Diagnosis(
        "missing-arch",
        "The wheel has no code for this card.",
        "Install a build that has the card's capability in torch.cuda.get_arch_list().",
    ),
    r"NVMLError_NoPermission": Diagnosis(
        "mig-permission", "NVML may not read the card that holds this MIG slice.", "Ask for the slice by its UUID."
    ),
    r"Cannot get the default device's memory stats": Diagnosis(
        "memory-stats", "lalamo's server cannot size its batches with this allocator.", "Pass it --vram-gb."
    ),
    r"RESOURCE_EXHAUSTED|CUDA_ERROR_OUT_OF_MEMORY|(CUDA|HIP|XPU|NPU) out of memory|CUDA error: out of memory": (
        OUT_OF_MEMORY
    ),
    r"\bMemoryError|_ArrayMemoryError|std::bad_alloc|DefaultCPUAllocator: can't allocate": OUT_OF_HOST_MEMORY,
    r"Falling back to cpu|Unable to initialize backend '(cuda|rocm)'|launch: error: JAX is on": Diagnosis(
        "cpu-fallback",
        "JAX cannot use the GPU.",
        "Install jax[cuda13], jax[cuda12] or the ROCm plugin where the job runs. See `launch doctor`.",
    ),
}

# Errors that only say that a subprocess failed. The real error is earlier in the log.
_SUBPROCESS_FAILED = re.compile(r"ChildFailedError|CalledProcessError|ProcessExitedException")
# Chained exceptions ("During handling of the above exception...") count as one traceback.
_TRACEBACK = re.compile(r"(?<!occurred:\n\n)(?<!exception:\n\n)Traceback \(most recent call last\)")
# How Python, XLA, PyTorch and most loggers begin a warning.
_WARNING = re.compile(r"Warning:|(?i:\bwarn(ing)?\b)|\bW\d{4} |: W |\[W\d* ")
# JAX logs these and goes on without the GPU, so they explain whatever fails later. A cause comes before its effect.
_NO_GPU = ("old-driver", "library-path", "memory-fraction", "rocm-allocator", "rocm-masks", "cpu-fallback")


@frozen
class _Mention:
    diagnosis: Diagnosis
    line: int
    is_warning: bool
    # It is in or after the traceback that ended the program, or there is no such traceback.
    is_in_ending: bool


def _mentions(text: str, ending: int) -> list[_Mention]:
    """The latest come first."""
    newlines, found = [match.start() for match in re.finditer("\n", text)], []
    for pattern, diagnosis in KNOWN.items():
        for match in re.finditer(pattern, text):
            line = bisect_left(newlines, match.end())
            is_warning = bool(_WARNING.search(text, newlines[line - 1] if line else 0, match.end()))
            found.append(_Mention(diagnosis, line, is_warning, match.end() > ending))
    return sorted(found, key=lambda mention: -mention.line)


def diagnose(lines: Sequence[str]) -> Diagnosis | None:
    """The known error in the last lines of a log that is the likeliest to have ended the program, if any.

    That is the last one in the last traceback. Anything earlier, and any warning, is something that it survived.
    """
    text = "\n".join(lines)
    tracebacks = [match.start() for match in _TRACEBACK.finditer(text)]
    has_ending = bool(tracebacks) and not _SUBPROCESS_FAILED.search(text, tracebacks[-1])
    mentions = _mentions(text, tracebacks[-1] if has_ending else 0)
    errors = [mention for mention in mentions if not mention.is_warning]
    fatal = [mention.diagnosis for mention in errors if mention.is_in_ending]
    if fatal and fatal[0].id != "cpu-fallback":
        return fatal[0]
    # A library may log an error and then raise a vaguer one. But programs often catch running out of memory.
    hints = [
        *sorted((each.diagnosis for each in mentions if each.diagnosis.id in _NO_GPU), key=_cause_before_effect),
        *(each.diagnosis for each in errors if each.diagnosis not in (OUT_OF_MEMORY, OUT_OF_HOST_MEMORY)),
        *(each.diagnosis for each in mentions if not tracebacks),
    ]
    return next(iter(hints), None)


def _cause_before_effect(diagnosis: Diagnosis) -> int:
    return _NO_GPU.index(diagnosis.id)
