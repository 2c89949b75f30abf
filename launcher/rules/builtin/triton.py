"""Rules for Triton, and for flash-linear-attention (FLA), whose kernels are written in it."""

from ...hardware.device import Family
from ...software.packages import Software
from ..rule import ALLOCATOR, AMPERE, Effect, Facts, label, rule

_TRITON = "https://github.com/triton-lang/triton"
_FLA = "https://github.com/fla-org/flash-linear-attention"

# The first Triton release that has each feature.
FEATURES = {
    "gather": (3, 2, 0),
    "tensor_descriptors": (3, 3, 0),
    "autotune_cache": (3, 4, 0),
    "3.4.0": (3, 4, 0),
    "3.5.1": (3, 5, 1),
    "3.7.1": (3, 7, 1),
}
# The package names under which Triton is published.
_DISTRIBUTIONS = ("triton", "pytorch-triton", "triton-rocm", "pytorch-triton-rocm", "triton-xpu", "pytorch-triton-xpu")


def triton_version(software: Software) -> tuple[int, ...]:
    """An empty tuple if Triton is not installed, so `() < version < limit` means installed and older."""
    return next(filter(None, map(software.version, _DISTRIBUTIONS)), ())


def _has_fla(software: Software) -> bool:
    return bool(software.version("fla-core") or software.version("flash-linear-attention"))


def tma_obstacle(facts: Facts) -> str | None:
    """Why FLA will not use the Tensor Memory Accelerator (TMA), or None if it will."""
    if facts.env.get("FLA_USE_TMA") != "1":
        return "FLA_USE_TMA is not 1"
    if not facts.target.cards:
        return "there is no card"
    if card := next((card for card in facts.target.cards if not card.has_tma), None):
        return f"{label(card)} lacks it"
    if triton_version(facts.software) < FEATURES["tensor_descriptors"]:
        return "it needs Triton 3.3 or later"
    return None


@rule(
    when="a card is below capability 8.0",
    does="`TRITON_F32_DEFAULT=ieee`",
    source=f"{_TRITON}/issues/4813",
)
def tf32(facts: Facts) -> Effect | None:
    if (card := facts.card(below=AMPERE)) is None:
        return None
    why = f"{label(card)} has no TF32, which Triton's float32 dot would use"
    return Effect(why, env={"TRITON_F32_DEFAULT": "ieee"})


@rule(
    when="`FLA_USE_TMA=1`, on a card that is neither NVIDIA 9.0 and up nor gfx1250, or with Triton below 3.3",
    does="warns",
    source=_FLA,
)
def tma(facts: Facts) -> Effect | None:
    obstacle = tma_obstacle(facts) if facts.env.get("FLA_USE_TMA") == "1" else None
    return Effect(f"FLA_USE_TMA=1 asks for TMA, which stays off: {obstacle}.") if obstacle else None


@rule(
    when="TMA is in use, or the card is a Blackwell",
    does="registers a Triton allocator for every thread",
    source=f"{_TRITON}/pull/10002",
)
def triton_allocator(facts: Facts) -> Effect | None:
    if tma_obstacle(facts) is None:
        return Effect("TMA's tensor descriptors need scratch memory at each launch", rewrites={ALLOCATOR: True})
    card = next((card for card in facts.target.cards if Family.BLACKWELL in card.families), None)
    if card is None or () < triton_version(facts.software) < FEATURES["tensor_descriptors"]:
        return None
    return Effect(f"on {label(card)}, Triton's kernels ask for scratch memory", rewrites={ALLOCATOR: True})


@rule(
    when="Triton is below 3.5.1 on a 12.1 card",
    does="points `TRITON_PTXAS_PATH` at a CUDA 13 ptxas, or warns that there is none",
    source=f"{_TRITON}/issues/8539",
)
def triton_ptxas(facts: Facts) -> Effect | None:
    card = facts.card((12, 1), (12, 2))
    if card is None or not () < triton_version(facts.software) < FEATURES["3.5.1"]:
        return None
    why = f"the ptxas inside this Triton does not know {label(card)}"
    if ptxas := facts.env.get("TRITON_PTXAS_PATH") or facts.software.cuda.ptxas13:
        return Effect(why, env={"TRITON_PTXAS_PATH": ptxas})
    return Effect(f"{why}. Upgrade Triton, or install CUDA 13's nvidia-cuda-nvcc.")


@rule(
    when="FLA is installed, and Triton is below 3.4.0",
    does="`FLA_CACHE_RESULTS=0`",
    source=_FLA,
)
def autotune_cache(facts: Facts) -> Effect | None:
    if not _has_fla(facts.software) or not () < triton_version(facts.software) < FEATURES["autotune_cache"]:
        return None
    return Effect("this Triton cannot cache autotuning results", env={"FLA_CACHE_RESULTS": "0"})


@rule(when="TileLang is installed, and there is no nvcc", does="`FLA_TILELANG=0`", source=_FLA)
def tilelang(facts: Facts) -> Effect | None:
    if not facts.software.version("tilelang") or facts.software.cuda.nvcc:
        return None
    return Effect("TileLang compiles with nvcc, and there is none", env={"FLA_TILELANG": "0"})


@rule(
    when="FLA is installed on a Hopper, with Triton from 3.4.0 and below 3.7.1, and TileLang cannot be used",
    does="warns",
    source=_FLA,
)
def gated_backward(facts: Facts) -> Effect | None:
    software = facts.software
    has_tilelang = software.version("tilelang") and software.cuda.nvcc and facts.env.get("FLA_TILELANG") != "0"
    affected = FEATURES["3.4.0"] <= triton_version(software) < FEATURES["3.7.1"]
    if not _has_fla(software) or not affected or has_tilelang or facts.card((9, 0), (10, 0)) is None:
        return None
    return Effect(
        "on a Hopper this Triton gets the backward pass of FLA's gated kernels wrong. "
        "Install Triton 3.7.1, or TileLang with nvcc."
    )
