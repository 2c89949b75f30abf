"""Rules for JAX's platform, XLA's flags and XLA's memory allocator."""

from ...hardware.device import Vendor
from ...hardware.memory import shared_fraction
from ...software.jax_plugins import has_other_plugins, jax_cuda
from .. import xla_flags
from ..rule import AMPERE, TORCH_FRACTION, Effect, Facts, label, rule

_JAX = "https://github.com/jax-ml/jax"
_PLATFORMS = {Vendor.NVIDIA: "cuda", Vendor.AMD: "rocm"}
# jaxlib accepts either name for the share of the card's memory that JAX takes, but not both.
_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_OTHER_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_UNIFIED_FRACTION = 0.5


@rule(
    when="the job is on NVIDIA or AMD cards, or on CPU",
    does="sets `JAX_PLATFORMS`, and the number of CPU devices; the child fails if JAX is elsewhere",
    source=f"{_JAX}/issues/30050",
)
def platform(facts: Facts) -> Effect | None:
    target = facts.target
    if not target.on_gpu and not target.unrestricted:
        devices = {"JAX_NUM_CPU_DEVICES": str(target.device_count)} if target.device_count > 1 else {}
        return Effect(f"the task runs on {target}", env={"JAX_PLATFORMS": "cpu", **devices}, overrides_user=True)
    if target.vendor not in _PLATFORMS:
        return None
    if facts.env.get("JAX_PLATFORMS", "").strip().startswith("cpu"):
        return Effect(f"JAX_PLATFORMS keeps JAX on CPU, although the job has {target}. Unset it to use the GPU.")
    name = _PLATFORMS[target.vendor]
    why = f"unless it is told to use {name}, JAX answers a broken install with a warning and runs on CPU"
    # An empty JAX_PLATFORMS counts as unset.
    return Effect(why, env={"JAX_PLATFORMS": f"{name},cpu"}, overrides_user=facts.env.get("JAX_PLATFORMS") == "")


@rule(
    when="`launch exec` finds no card, and JAX has a CUDA plugin",
    does="`JAX_PLATFORMS=cpu`; if JAX has a plugin for another accelerator, only `JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1`",
    source=f"{_JAX}/blob/main/jax_plugins/cuda/__init__.py",
)
def no_card(facts: Facts) -> Effect | None:
    if not facts.target.unrestricted or not jax_cuda(facts.software):
        return None
    why = "there is no NVIDIA card, and JAX's CUDA plugin would log an error or crash while it looks for CUDA"
    if has_other_plugins(facts.software) or facts.env.get("PJRT_NAMES_AND_LIBRARY_PATHS"):
        # The probes may not know that accelerator, so JAX must stay free to choose it. JAX passes over CUDA by itself
        # where there is no NVIDIA device file, and this variable turns off the plugin's only call to CUDA before that.
        return Effect(why, env={"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"})
    return Effect(why, env={"JAX_PLATFORMS": "cpu"}, overrides_user=facts.env.get("JAX_PLATFORMS") == "")


@rule(
    when="a lane runs on several nodes",
    does="calls `jax.distributed.initialize` before JAX starts, and on CPU turns the compilation cache off",
    source="https://docs.jax.dev/en/latest/multi_process.html",
)
def distributed(facts: Facts) -> Effect | None:
    if facts.resources.nodes == 1 or not facts.is_lane:
        return None
    why = "the nodes must be joined before JAX starts, which importing lalamo already does"
    if facts.target.on_gpu:
        return Effect(why, rewrites={"jax.distributed": True})
    why += ", and on CPU a second start with JAX's compilation cache hangs in the first step"
    return Effect(why, env={"JAX_ENABLE_COMPILATION_CACHE": "false"}, rewrites={"jax.distributed": True})


@rule(
    when="CPU devices stand in for a card",
    does="`GLIBC_TUNABLES=glibc.malloc.hugetlb=1`",
    source="https://www.gnu.org/software/libc/manual/html_node/Memory-Allocation-Tunables.html",
)
def huge_pages(facts: Facts) -> Effect | None:
    if not facts.target.cpu_fallback:
        return None
    why = "on CPU, XLA maps gigabytes of scratch memory anew at every step, and huge pages halve the kernel's time"
    return Effect(why, env={"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"})


@rule(
    when="a card is below capability 8.0, or a lane runs on a real one of 9.x",
    does="`--xla_gpu_enable_triton_gemm=false`",
    source=f"{_JAX}/issues/26799",
)
def triton_gemm(facts: Facts) -> Effect | None:
    if card := facts.card(below=AMPERE):
        why = f"XLA's Triton matmuls need capability 8.0, which {label(card)} is below"
    elif facts.is_lane and facts.target.on_gpu and facts.card((9, 0), (10, 0)):
        why = "tuning XLA's Triton matmuls triples a lane's compile time, and cuBLAS is as fast"
    else:
        return None
    return Effect(why, xla_flags={"xla_gpu_enable_triton_gemm": "false"})


@rule(
    when="a lane runs on a real card of 9.x",
    does="`--xla_gpu_autotune_level=0`",
    source="https://openxla.org/xla/flags_guidance",
)
def no_autotuning(facts: Facts) -> Effect | None:
    if not (facts.is_lane and facts.target.on_gpu and facts.card((9, 0), (10, 0))):
        return None
    why = "timing kernels lengthens a lane's compilation, and keeps it from compiling while the card works"
    return Effect(why, xla_flags={"xla_gpu_autotune_level": "0"})


@rule(
    when="jax is 0.10.2 to 0.11.0, with a CUDA plugin, and `--xla_gpu_ftz` is not set",
    does="adds `-nvptx-allow-ftz-atomics` to `--xla_backend_extra_options`, which is fatal on jaxlib 0.12",
    source=f"{_JAX}/issues/38806",
)
def scatter_atomics(facts: Facts) -> Effect | None:
    software = facts.software
    versions = [software.version("jax"), software.version("jaxlib") or software.version("jax")]
    is_affected = jax_cuda(software) and all((0, 10, 2) <= version <= (0, 11, 0) for version in versions)
    if not is_affected or xla_flags.settings(facts.xla_flags).get("--xla_gpu_ftz") == "true":
        return None
    why = f"in jax {software.packages['jax']}, a float32 scatter-add is up to 2000 times slower without native atomics"
    return Effect(why, xla_flags={"xla_backend_extra_options": "-nvptx-allow-ftz-atomics"}, relies_on=("jax",))


@rule(
    when="AlphaFold 3 is installed, and a card is 7.x",
    does="`--xla_disable_hlo_passes=custom-kernel-fusion-rewriter`",
    source="https://github.com/google-deepmind/alphafold3/issues/59",
)
def custom_kernel_fusion(facts: Facts) -> Effect | None:
    if not facts.software.version("alphafold3") or (card := facts.card((7, 0), AMPERE)) is None:
        return None
    why = f"on {label(card)} this pass gives AlphaFold 3 wrong numbers, with no error"
    return Effect(why, xla_flags={"xla_disable_hlo_passes": "custom-kernel-fusion-rewriter"})


@rule(
    when="jax is 0.4.31, on several nodes",
    does="`--xla_gpu_shard_autotuning=false`",
    source=f"{_JAX}/issues/22995",
)
def shard_autotuning(facts: Facts) -> Effect | None:
    if facts.resources.nodes == 1 or facts.software.version("jax") != (0, 4, 31):
        return None
    why = "the processes of jax 0.4.31 fail to fetch each other's autotuning results"
    return Effect(why, xla_flags={"xla_gpu_shard_autotuning": "false"}, relies_on=("jax",))


@rule(
    when="the card shares the host's memory, as a GB10 does",
    does=f"`{_FRACTION}={_UNIFIED_FRACTION}`",
    source="https://github.com/marin-community/marin/pull/2142",
)
def unified_memory(facts: Facts) -> Effect | None:
    card = next((card for card in facts.target.real_cards if card.unified_memory), None)
    if card is None or facts.env.get(_OTHER_FRACTION) or facts.target.share < 1:
        return None
    why = f"{label(card)} shares the host's memory, of which JAX would take most"
    return Effect(why, env={_FRACTION: str(_UNIFIED_FRACTION)})


@rule(
    when="the task has a share of a card, as with `t4:0.25`",
    does=f"sets `{_FRACTION}` and PyTorch's memory fraction to that share, less the CUDA context",
    source="https://docs.jax.dev/en/latest/gpu_memory_allocation.html",
)
def card_share(facts: Facts) -> Effect | None:
    share, card = facts.target.share, next(iter(facts.target.real_cards or facts.target.cards), None)
    if share == 1:
        return None
    fraction = shared_fraction(card, share * _UNIFIED_FRACTION if card and card.unified_memory else share)
    if card and fraction <= 0:
        return Effect(f"{share} of {label(card)} has no room beside the CUDA context. Ask for more.", refuses=True)
    software, variable = facts.software, _OTHER_FRACTION if facts.env.get(_OTHER_FRACTION) else _FRACTION
    may_use_torch = software.python is None or software.guessed or (software.version("torch") and not facts.is_lane)
    return Effect(
        f"other tasks use the same card, and this one has {share} of it",
        env={variable: str(fraction)},
        rewrites={TORCH_FRACTION: fraction} if may_use_torch else {},
        overrides_user=True,
    )


@rule(
    when=f"`{_OTHER_FRACTION}` is set",
    does=f"`{_FRACTION}=` (empty)",
    source=f"{_JAX}/blob/main/jaxlib/xla_client.py",
)
def memory_fraction(facts: Facts) -> Effect | None:
    if not facts.env.get(_OTHER_FRACTION):
        return None
    why = f"lalamo sets {_FRACTION} if it is unset, and jaxlib refuses it together with {_OTHER_FRACTION}"
    return Effect(why, env={_FRACTION: ""})


@rule(
    when="the card is AMD's",
    does="`XLA_PYTHON_CLIENT_ALLOCATOR=default`",
    source="https://github.com/openxla/xla/blob/main/xla/pjrt/gpu/se_gpu_pjrt_client.cc",
)
def rocm_allocator(facts: Facts) -> Effect | None:
    if facts.target.vendor != Vendor.AMD:
        return None
    why = "lalamo asks for the cuda_async allocator, with which the ROCm backend does not start"
    return Effect(why, env={"XLA_PYTHON_CLIENT_ALLOCATOR": "default"})
