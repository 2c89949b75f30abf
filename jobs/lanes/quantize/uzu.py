"""What the uzu inference engine can load, going by the source of uzu 0.5.19. Nothing here imports JAX.

Each rule names the file that it follows, under `crates/backend-uzu/src`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any

from launcher.lane import LaneError

from ...formats import UNQUANTIZED, NumberFormat
from ...inputs.shapes import LayerConfig
from ...joined import JoinedFormat, MatrixFormat

_UZU = "uzu 0.5.19"
# The release of lalamo whose files it reads (utils/version.rs). It refuses any key or tensor that it does not know.
_FORMAT = "0.15.0"
# Those that have a kernel (backends/metal/kernel/attention), and that encodable_block/mixer/delta_net.rs allows.
_ATTENTION_HEAD_SIZES = (64, 128, 256, 512)
_DELTA_NET_HEAD_SIZE = 128
# encodable_block/mlp/moe/mod.rs
_MOST_EXPERTS, _MOST_ACTIVE_EXPERTS = 512, 128
# Norms, convolutions and the state of recurrent mixers are float32 (encodable_block/normalization.rs and mixer/).
# Every other float must be bfloat16 (engine/language_model/mod.rs), and none is converted (parameters/loader.rs).
_FLOAT32_ARRAY = re.compile(r"norm\.(scales|biases)$|\.conv(\.|$)|\.(a_log|dt_bias|gate_bias|skip_connection_weight)$")


def needed_dtype(array: str) -> str:
    return "float32" if _FLOAT32_ARRAY.search(array) else "bfloat16"


def problems(
    formats: Mapping[str, MatrixFormat], layers: Sequence[LayerConfig], dtypes: Mapping[str, str]
) -> list[str]:
    """Why uzu could not load a model, each reason with the first place that it applies to.

    `dtypes` has the matrices and the other float arrays as they are before rounding, by name.
    """
    first_place: dict[str, str] = {}
    grids = {name: each.as_stored if isinstance(each, JoinedFormat) else each for name, each in formats.items()}
    for place, problem in (*_format_problems(grids), *_dtype_problems(grids, dtypes), *_layer_problems(layers)):
        first_place.setdefault(problem, place)
    return [f"{place} {problem}" for problem, place in first_place.items()]


def refuse(found: Sequence[str]) -> None:
    if found:
        raise LaneError(f"uzu cannot take this model. {'. '.join(found)}.", key="for_uzu")


def format_doubt() -> str | None:
    """This is no ground for a refusal: no setting changes it, and a later uzu may read the format."""
    if (written := version("lalamo")) == _FORMAT:
        return None
    return (
        f"the model is in the format of lalamo {written}. {_UZU} reads that of {_FORMAT}, and refuses this one. "
        f"Use an uzu whose TOOLCHAIN_VERSION is {written}."
    )


def metric(found: Sequence[str]) -> str:
    return "no" if found else f"needs format {version('lalamo')}" if format_doubt() else "yes"


def _format_problems(formats: Mapping[str, NumberFormat]) -> Iterator[tuple[str, str]]:
    for name, format in formats.items():
        # This is from a user's report. The loader itself accepts them.
        if format.bits != UNQUANTIZED and format.stored_bits == 8 and not format.symmetric:
            yield name, f"has zero points at {format.bits} bits: make it symmetric"
        if format.bits != UNQUANTIZED and ".experts." in name:
            yield name, "holds quantized experts: give `*.experts.*` 16 bits"


def _dtype_problems(formats: Mapping[str, NumberFormat], dtypes: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for name, dtype in dtypes.items():
        # Rounding gives a matrix bfloat16 scales, whatever it was before.
        if (name in formats and formats[name].bits != UNQUANTIZED) or dtype == needed_dtype(name):
            continue
        fix = f"save the model in {needed_dtype(name)} first"
        if name.startswith("embedding.") and name in formats:
            fix = f"set `embedding_bits: 8`, or {fix}"
        elif name in formats and ".experts." not in name:
            fix = f"quantize it, or {fix}"
        yield name, f"stays {dtype}, and uzu takes only {needed_dtype(name)} there: {fix}"


def _layer_problems(layers: Sequence[LayerConfig]) -> Iterator[tuple[str, str]]:
    for index, layer in enumerate(layers):
        for problem in (*_mixer_problems(layer["mixer_config"]), *_expert_problems(layer["mlp_config"])):
            yield f"layers.{index}", f"{problem}: choose another model"


def _mixer_problems(mixer: Mapping[str, Any]) -> Iterator[str]:
    if mixer["type"] == "AttentionConfig" and mixer["head_dim"] not in _ATTENTION_HEAD_SIZES:
        sizes = ", ".join(map(str, _ATTENTION_HEAD_SIZES))
        yield f"has attention heads of size {mixer['head_dim']}, and uzu has kernels only for {sizes}"
    if mixer["type"] == "DeltaNetConfig":
        for size in sorted({mixer["head_dim"], mixer["value_head_dim"]} - {_DELTA_NET_HEAD_SIZE}):
            yield f"has DeltaNet heads of size {size}, and uzu takes only {_DELTA_NET_HEAD_SIZE}"


def _expert_problems(mlp: Mapping[str, Any]) -> Iterator[str]:
    if mlp["type"] != "MixtureOfExpertsConfig":
        return
    expert = mlp["expert_config"]
    if mlp["num_shared_experts"] or mlp["gate_config"] is not None:
        yield "has shared experts, which uzu lacks"
    if not (mlp["router_has_biases"] and expert["has_up_biases"] and expert["has_down_biases"]):
        yield "has a router or experts with no biases, which uzu requires"
    if mlp["num_routed_experts"] > _MOST_EXPERTS or mlp["num_active_routed_experts"] > _MOST_ACTIVE_EXPERTS:
        yield f"has more experts than uzu's {_MOST_EXPERTS}, of which {_MOST_ACTIVE_EXPERTS} may be active"
