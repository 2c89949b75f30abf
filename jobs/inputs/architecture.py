"""What a Hugging Face model computes, in plain values. A run is planned from these, without JAX or lalamo."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

type Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu"]


@dataclass(frozen=True)
class Rope:
    kind: Literal["default", "linear", "llama3", "yarn", "longrope"]
    base: float
    channels: int
    longest: int
    # The further arguments of lalamo's class for this kind.
    scaling: Mapping[str, float | tuple[float, ...]]
    # The factor by which transformers' queries and keys are larger than those that lalamo's class gives.
    gain: float = 1.0
    # Whether transformers changes the frequencies for a sequence of more than `longest` tokens, which lalamo cannot.
    changes_when_longer: bool = False


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int
    groups: int
    head_size: int
    rope: Rope | None
    window: int | None
    # None stands for the inverse square root of the head size.
    scale: float | None = None
    soft_cap: float | None = None
    input_biases: bool = False
    output_biases: bool = False
    has_sinks: bool = False
    # The norm on each head's queries and keys.
    norm: Literal["weighted", "weightless"] | None = None
    # Where the checkpoint keeps the output gate, if there is one.
    gate: Literal["q_proj", "gate_proj"] | None = None
    normalizes_values: bool = False
    values_are_keys: bool = False
    # The layer whose keys and values this one reuses.
    shares_from: int | None = None


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    heads: int
    groups: int
    key_size: int
    value_size: int
    kernel: int


@dataclass(frozen=True)
class ShortConvolution:
    kernel: int


@dataclass(frozen=True)
class Dense:
    width: int
    activation: Activation
    biases: bool = False


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    active: int
    width: int
    # GPT-OSS has biases, no shared expert, and a clipped activation with this slope and limit. Qwen has None.
    clipped: tuple[float, float] | None = None


@dataclass(frozen=True)
class Layer:
    mixer: Attention | DeltaNet | ShortConvolution
    mlp: Dense | Experts


@dataclass(frozen=True)
class Norm:
    epsilon: float
    # What is added to the stored weights.
    offset: float | None = None
    # Whether the weights are applied in float32 too, and not only the normalization.
    in_float32: bool = False


@dataclass(frozen=True, kw_only=True)
class Architecture:
    model_type: str
    vocabulary: int
    width: int
    # The width of an MLP, unless its layer has another.
    mlp_width: int
    tied: bool
    layers: tuple[Layer, ...]
    norm: Norm
    output_norm: Norm
    # The norm on the outputs of each mixer and MLP.
    post_norm: Norm | None = None
    normalizes_embeddings: bool = False
    embedding_scale: float | None = None
    logit_scale: float | None = None
    logit_cap: float | None = None
    scales_layer_outputs: bool = False
    # The rows of the table of per-layer embeddings, and its channels for each layer.
    per_layer_table: tuple[int, int] | None = None

    @property
    def longest_exact_sequence(self) -> int | None:
        """The length past which the logits are not those of transformers, if there is one."""
        ropes = [layer.mixer.rope for layer in self.layers if isinstance(layer.mixer, Attention)]
        return min((rope.longest for rope in ropes if rope and rope.changes_when_longer), default=None)
