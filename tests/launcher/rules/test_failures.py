"""Known errors in a failed job's log."""

import pytest

from launcher.rules.failures import KNOWN, OVER_QUOTA, diagnose

TRACEBACK = "Traceback (most recent call last):"
OOM = "jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8.00GiB."
SAMPLES = {
    "disk-full": "OSError: [Errno 28] No space left on device",
    "rewrite": "launch: error: cannot apply the rewrite torch.blas to this torch",
    "bf16-algorithm": "UNIMPLEMENTED: Unsupported algorithm on the current device(s): ALG_DOT_BF16_BF16_F32",
    "mesh": "Length of device assignment 1 is not equal to the size of the mesh 2",
    "pallas-triton": "Triton support is only enabled for Ampere GPUs (compute capability 8.0) and up, but got compute capability 7.5.",
    "xla-flag": "Unknown flags in XLA_FLAGS: --xla_gpu_graph_level=0 --b",
    "old-driver": "Unable to initialize backend 'cuda': CUDA driver version is insufficient for CUDA runtime version",
    "library-path": "Unable to load cuSPARSE. Is it installed?\nFalling back to cpu.",
    "memory-fraction": "ValueError: XLA_CLIENT_MEM_FRACTION is specified together with XLA_PYTHON_CLIENT_MEM_FRACTION",
    "rocm-allocator": "Unable to initialize backend 'rocm': CUDA async allocator requires CUDA >= 11.2",
    "rocm-masks": "RuntimeError: No HIP GPUs are available",
    "triton-ptxas": "ptxas fatal   : Value 'sm_121a' is not defined for option 'gpu-name'",
    "old-ptxas": "ptxas does not support CC 9.0",
    "old-cudnn": "Compute capability 10.3 requires cuDNN version >= 9.11.",
    "volta-cudnn": "<unknown cudnn status: 5003>",
    "autotuning": "INTERNAL: Autotuning failed for HLO: x\nwith error: DEVICE_TYPE_INVALID",
    "shard-autotuning": "DEADLINE_EXCEEDED: GetKeyValue() timed out with key: gemm_fusion_autotuning_results_1",
    "nvls": "Failed to bind NVLink SHARP (NVLS) Multicast memory",
    "cuda-graphs": "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
    "device-ordinal": "CUDA_ERROR_INVALID_DEVICE: invalid device ordinal",
    "triton-allocator": "Kernel requires a runtime memory allocation, but no allocator was set.",
    "tf32": 'File "triton/compiler.py"\nIndexError: map::at',
    "shared-memory": "out of resource: shared memory, Required: 131072, Hardware limit: 101376",
    "missing-arch": "CUDA error: no kernel image is available for execution on the device",
    "mig-permission": "NVMLError_NoPermission: Insufficient Permissions",
    "memory-stats": "Cannot get the default device's memory stats, use --vram-gb",
    "out-of-memory": OOM,
    "out-of-host-memory": "terminate called after throwing an instance of 'std::bad_alloc'",
    "cpu-fallback": "An NVIDIA GPU may be present on this machine, but a CUDA-enabled jaxlib is not installed. Falling back to cpu.",
}


@pytest.mark.parametrize("known", KNOWN.values(), ids=lambda known: known.id)
def test_each_known_error_is_recognized(known):
    sample = "OSError: [Errno 122] Disk quota exceeded" if known == OVER_QUOTA else SAMPLES[known.id]
    assert diagnose(["step 1", TRACEBACK, *sample.splitlines()]) == known


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([TRACEBACK, "KeyError: 'x'"], None),
        ([OOM, "retrying with half the batch", TRACEBACK, "KeyError: 'x'"], None),
        (
            [TRACEBACK, OOM, TRACEBACK, "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:"],
            "out-of-memory",
        ),
        (
            [
                TRACEBACK,
                OOM,
                "",
                "The above exception was the direct cause of the following exception:",
                "",
                TRACEBACK,
                "RuntimeError",
            ],
            "out-of-memory",
        ),
    ],
)
def test_an_error_that_the_program_survived_is_not_the_cause(lines, expected):
    assert getattr(diagnose(lines), "id", None) == expected


PTXAS_WARNING = "W0101 12:00:00.0 7 asm_compiler.cc:231] Falling back to the CUDA driver; ptxas does not support CC 9.0"


@pytest.mark.parametrize("survived", SAMPLES)
@pytest.mark.parametrize("fatal", ["out-of-memory", "out-of-host-memory", "disk-full", "mesh"])
@pytest.mark.parametrize("between", [[], [TRACEBACK]])
def test_the_last_error_is_the_cause_whatever_came_before(survived, between, fatal):
    assert diagnose([*SAMPLES[survived].splitlines(), "step 2", *between, SAMPLES[fatal]]).id == fatal


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([PTXAS_WARNING, TRACEBACK, OOM], "out-of-memory"),
        ([TRACEBACK, OOM, PTXAS_WARNING], "out-of-memory"),
        ([PTXAS_WARNING, TRACEBACK, "KeyError: 'x'"], None),
        ([PTXAS_WARNING, "Segmentation fault"], "old-ptxas"),
        ([f"WARNING: {SAMPLES['old-driver']}", TRACEBACK, "launch: error: JAX is on cpu"], "old-driver"),
    ],
)
def test_a_warning_is_the_cause_only_if_nothing_else_can_be(lines, expected):
    assert getattr(diagnose(lines), "id", None) == expected


def test_status_gives_the_cause_and_the_fix(workspace):
    workspace.write(
        "spec.yaml", f"""steps: {{a: {{command: [sh, -c, 'echo "{SAMPLES["bf16-algorithm"]}"; seq 100; exit 1']}}}}"""
    )
    workspace.launch("run", "spec.yaml", status=1)
    (task,) = workspace.json("status")["tasks"]
    assert (task["cause"], task["diagnosis"]["id"]) == ("failed", "bf16-algorithm")
    assert "has no bfloat16 matmul. Use float32 activations" in workspace.launch("status").stdout
