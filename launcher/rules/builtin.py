"""The rules. A new workaround is one function here, its id in `RULES`, and a test."""

from ..hardware.device import Device
from .rule import ACTIVATION_DTYPE, ATTENTION, MESH, Effect, Facts, Rule

_AMPERE = (8, 0)
_TRITON_GEMM = "xla_gpu_enable_triton_gemm"


def _before_ampere(facts: Facts) -> Device | None:
    return next((card for card in facts.target.cards if card.capability < _AMPERE), None)


def _named(card: Device) -> str:
    return f"the {card.name} (capability {card.arch})"


def platform(facts: Facts) -> Effect:
    if facts.target.on_gpu:
        why = "unless it is told to use CUDA, JAX answers a broken CUDA install with a warning and runs on CPU"
        return Effect(why, env={"JAX_PLATFORMS": "cuda,cpu"})
    devices = {"JAX_NUM_CPU_DEVICES": str(facts.target.device_count)} if facts.target.device_count > 1 else {}
    return Effect(f"the task runs on {facts.target}", env={"JAX_PLATFORMS": "cpu", **devices})


def huge_pages(facts: Facts) -> Effect | None:
    if not facts.target.cpu_fallback or "GLIBC_TUNABLES" in facts.env:
        return None
    why = "on CPU, XLA maps gigabytes of scratch memory anew at every step, and huge pages halve the kernel's time"
    return Effect(why, env={"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"})


def attention(facts: Facts) -> Effect | None:
    if ATTENTION in facts.rewrites:
        return None
    asked = facts.env.get("UZU_ATTENTION_IMPL", "").strip().lower()
    if asked in ("xla", "pallas"):
        return Effect(f"UZU_ATTENTION_IMPL asks for {asked}", rewrites={ATTENTION: asked})
    if card := _before_ampere(facts):
        return Effect(f"{_named(card)} cannot run lalamo's Pallas attention kernel", rewrites={ATTENTION: "xla"})
    if card := next((card for card in facts.target.cards if card.capability[0] == 12), None):
        why = f"lalamo would give {_named(card)} a Pallas kernel whose tcgen05 instructions it lacks"
        return Effect(why, rewrites={ATTENTION: "xla"})
    return None


def activations(facts: Facts) -> Effect | None:
    card = _before_ampere(facts)
    if card is None or facts.rewrites.get(ACTIVATION_DTYPE) == "float32":
        return None
    if ACTIVATION_DTYPE in facts.rewrites:
        return Effect(
            f"{_named(card)} has no bfloat16 matmul, so XLA would fail with ALG_DOT_BF16_BF16_F32, and changing "
            f"attention does not help. Remove rewrites.{ACTIVATION_DTYPE}, or use a card of capability 8.0 or more.",
            refuses=True,
        )
    why = f"{_named(card)} has no bfloat16 matmul, and loading float32 weights does not change the activations"
    return Effect(why, rewrites={ACTIVATION_DTYPE: "float32"})


def triton_gemm(facts: Facts) -> Effect | None:
    card = _before_ampere(facts)
    if card is None or _TRITON_GEMM in facts.xla_flags:
        return None
    why = f"XLA's Triton matmuls need capability 8.0, which {_named(card)} is below"
    return Effect(why, xla_flags={_TRITON_GEMM: "false"})


def mesh(facts: Facts) -> Effect | None:
    count = facts.target.device_count
    if count == 1:
        return None
    why = f"outside jax.set_mesh, a jit over {count} devices fails on the length of its device assignment"
    return Effect(why, rewrites={MESH: facts.parallel})


RULES: dict[str, Rule] = {
    "platform": platform,
    "huge-pages": huge_pages,
    "attention": attention,
    "activations": activations,
    "triton-gemm": triton_gemm,
    "mesh": mesh,
}
