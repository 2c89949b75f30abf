"""Rules for PyTorch's backend settings. Its defaults are good, so these only check what the user has set."""

from collections.abc import Iterator

from ...hardware.device import Device, Vendor
from ..rule import AMPERE, Effect, Facts, label, rule

_SOURCE = "https://docs.pytorch.org/docs/stable/backends.html"
ATTENTION_BACKENDS = ("flash_attention", "memory_efficient_attention", "math_attention", "cudnn_attention")
_NEED_AMPERE = ("matmul_tf32", "cudnn_tf32", "flash_attention", "cudnn_attention")
_LIBRARIES = ("torch.blas", "torch.linalg", "torch.cufft_plan_cache_size")


def _why_unsupported(card: Device, switch: str) -> str | None:
    """Why the card cannot use the feature that a `rewrites.torch` switch turns on, or None if it can."""
    if switch in _NEED_AMPERE and card.capability_in(below=AMPERE):
        return f"{label(card)} is below capability 8.0"
    if switch == "cudnn_attention" and card.vendor != Vendor.NVIDIA:
        return f"{label(card)} has no cuDNN"
    return None


def _unsupported_switches(facts: Facts) -> Iterator[tuple[str, str]]:
    """Each switch that the user turned on and a card cannot use, with the reason."""
    for key, value in facts.rewrites.items():
        reasons = (_why_unsupported(card, key.removeprefix("torch.")) for card in facts.target.cards)
        if value is True and (reason := next(filter(None, reasons), None)):
            yield key, reason


@rule(
    when="the spec turns on TF32, or flash or cuDNN attention, for a card that lacks it",
    does="turns it off; refuses if no attention backend is left",
    source=_SOURCE,
)
def torch_switches(facts: Facts) -> Effect | None:
    reasons = dict(_unsupported_switches(facts))
    why = "; ".join(f"{key} is off, as {reason}" for key, reason in reasons.items())
    enabled = [name for name in ATTENTION_BACKENDS if facts.rewrites.get(f"torch.{name}") is not False]
    if all(any(_why_unsupported(card, name) for card in facts.target.cards) for name in enabled):
        fix = "Set rewrites.torch.memory_efficient_attention or rewrites.torch.math_attention to true."
        return Effect(f"{why}{'; ' * bool(why)}no attention backend is left for {facts.target}. {fix}", refuses=True)
    return Effect(why, rewrites=dict.fromkeys(reasons, False), overrides_user=True) if reasons else None


@rule(
    when="the spec names a BLAS or linear algebra library, or a cuFFT cache, that the target lacks",
    does="refuses on a card, and leaves the setting out on CPU",
    source=_SOURCE,
)
def torch_libraries(facts: Facts) -> Effect | None:
    given = [key for key in _LIBRARIES if key in facts.rewrites]
    blas = facts.rewrites.get("torch.blas")
    for card in facts.target.cards:
        if card.vendor == Vendor.NVIDIA and blas in ("hipblas", "ck"):
            return Effect(f"{blas} is AMD's, and {label(card)} is not. Set rewrites.torch.blas=cublas.", refuses=True)
        if card.vendor not in (Vendor.NVIDIA, Vendor.AMD) and given:
            return Effect(f"{label(card)} has neither CUDA nor ROCm. Remove rewrites.{given[0]}.", refuses=True)
    if given and not facts.target.on_gpu:
        why = f"{', '.join(given)} can only be set on a GPU, and the task runs on CPU"
        return Effect(why, rewrites=dict.fromkeys(given), overrides_user=True)
    return None
