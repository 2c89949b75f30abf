"""Rules that choose lalamo's and the lanes' kernels, dtypes and mesh."""

from ..rule import ACTIVATION_DTYPE, AMPERE, ATTENTION, LANE_ATTENTION, LANE_KERNELS, MESH, Effect, Facts, label, rule

_LALAMO = "https://github.com/trymirai/lalamo"


@rule(
    when="a card is below capability 8.0 or is 12.x, or is 10.0 or more with jax 0.12.1 or later, or "
    "`UZU_ATTENTION_IMPL` is `xla` or `pallas`",
    does="XLA attention in lalamo, or the kind that the variable names",
    source=f"{_LALAMO}/blob/main/lalamo/kernels/attention/pallas_decode.py",
)
def attention(facts: Facts) -> Effect | None:
    asked = facts.env.get("UZU_ATTENTION_IMPL", "").strip().lower()
    if asked in ("xla", "pallas"):
        return Effect(f"UZU_ATTENTION_IMPL asks for {asked}", rewrites={ATTENTION: asked})
    if card := facts.card(below=AMPERE):
        return Effect(f"{label(card)} cannot run lalamo's Pallas attention kernel", rewrites={ATTENTION: "xla"})
    if card := facts.card((12, 0), (13, 0)):
        why = f"lalamo would give {label(card)} a Pallas kernel whose tcgen05 instructions it lacks"
        return Effect(why, rewrites={ATTENTION: "xla"})
    if facts.software.version("jax") >= (0, 12, 1) and (card := facts.card((10, 0))):
        why = f"lalamo would give {label(card)} a Pallas kernel that calls transpose_ref, which this jax has removed"
        return Effect(why, rewrites={ATTENTION: "xla"})
    return None


@rule(
    when="a card is below capability 8.0",
    does="float32 activations and KV cache in lalamo; refuses an explicit bfloat16",
    source="https://github.com/openxla/xla/blob/main/xla/service/algorithm_util.cc",
)
def activations(facts: Facts) -> Effect | None:
    if (card := facts.card(below=AMPERE)) is None:
        return None
    if facts.rewrites.get(ACTIVATION_DTYPE) == "bfloat16":
        return Effect(
            f"{label(card)} has no bfloat16 matmul, so XLA would fail with ALG_DOT_BF16_BF16_F32, and changing "
            f"attention does not help. Remove rewrites.{ACTIVATION_DTYPE}, or use a card of capability 8.0 or more.",
            refuses=True,
        )
    why = f"{label(card)} has no bfloat16 matmul, and loading float32 weights does not change the activations"
    return Effect(why, rewrites={ACTIVATION_DTYPE: "float32"})


@rule(
    when="a lane runs on one real card, of capability 8.x or 9.x",
    does="cuDNN's fused attention in the lanes' bfloat16 passes over whole sequences",
    source="https://docs.jax.dev/en/latest/_autosummary/jax.nn.dot_product_attention.html",
)
def fused_attention(facts: Facts) -> Effect | None:
    target = facts.target
    if not (facts.is_lane and target.on_gpu and target.device_count * facts.resources.nodes == 1):
        return None
    if not target.cards or not all(card.capability_in(AMPERE, (10, 0)) for card in target.cards):
        return None
    why = "lalamo's only attention with a gradient writes every score to memory"
    return Effect(why, rewrites={LANE_ATTENTION: "cudnn"})


@rule(
    when="a lane runs on real cards of capability 9.x",
    does="a Pallas kernel for the search inside each group of weights",
    source="https://docs.jax.dev/en/latest/pallas/gpu/reference.html",
)
def rounding_kernel(facts: Facts) -> Effect | None:
    cards = facts.target.real_cards
    if not (facts.is_lane and cards and all(card.capability_in((9, 0), (10, 0)) for card in cards)):
        return None
    return Effect("in XLA the search is a loop of a hundred small kernels", rewrites={LANE_KERNELS: "pallas"})


@rule(
    when="there are several devices",
    does="every thread runs inside the mesh of the latest `ShardingConfig` over several devices",
    source="https://docs.jax.dev/en/latest/_autosummary/jax.set_mesh.html",
)
def mesh(facts: Facts) -> Effect | None:
    count = facts.target.device_count * facts.resources.nodes
    if count == 1:
        return None
    why = f"outside jax.set_mesh, a jit over {count} devices fails on the length of its device assignment"
    return Effect(why, rewrites={MESH: facts.resources.parallel.value})


@rule(
    when="the command is `lalamo`, at version 0.17.0",
    does="loads a model inside its mesh",
    source=f"{_LALAMO}/blob/main/lalamo/main.py",
)
def load_in_mesh(facts: Facts) -> Effect | None:
    python = facts.software.python
    if python is None or python.program != "lalamo" or facts.software.version("lalamo") != (0, 17, 0):
        return None
    why = "lalamo's own commands load a model outside its mesh, where int4 zero points fail an assertion"
    return Effect(why, rewrites={"lalamo.load_in_mesh": True})
