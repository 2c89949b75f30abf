"""The formats that `export` writes, and what the engines that read them cannot compute. Nothing here imports JAX."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ..targets import Target
from .description import Description, Family

type ExportTarget = Literal["lalamo", "uzu", "gguf", "mlx", "compressed-tensors", "safetensors"]


@dataclass(frozen=True, kw_only=True)
class Engine:
    """The limits of an engine with its own code for each family. Such code reads only some of the config."""

    name: str
    families_with_biases: tuple[Family, ...]
    caps_logits: bool

    def problems(self, model: Description) -> Iterator[str]:
        is_gemma = model.family == "gemma3"
        if model.activation != ("gelu_pytorch_tanh" if is_gemma else "silu"):
            yield f"the activation {model.activation}"
        if (model.input_biases or model.mlp_biases) and model.family not in self.families_with_biases:
            yield "biases"
        if model.family == "qwen2" and model.head_size * model.heads != model.width:
            yield "a `head_dim` other than `hidden_size` over `num_attention_heads`"
        if is_gemma and model.window_period is None:
            yield "`layer_types` that do not repeat"
        if model.logit_cap and not self.caps_logits:
            yield "`final_logit_softcapping`"
        if model.rope.scaling.get("truncate") is False:
            yield "YaRN with `truncate: false`"

    def longest(self, model: Description) -> int:
        """The longest sequence for which the engine's logits are the model's. It has windows only for Gemma."""
        return model.longest if model.family == "gemma3" else min(model.longest, model.window or model.longest)


@dataclass(frozen=True, kw_only=True)
class Format:
    # The module of this package whose `write(shipment, output)` returns the paths that it has written.
    module: str
    title: str
    # The target that the matrices must have been rounded for. None takes any, since it stores their plain values.
    grids: Target | None
    # The folder of the output that holds the files, and with that the root of an upload.
    folder: str = "model"
    # For the model card: the hub's name for the library, and a command that runs the model, which is at {place}.
    library: str
    command: str
    # None if it follows the config as transformers does.
    engine: Engine | None = None


_WITH_BIASES: tuple[Family, ...] = ("llama", "mistral", "qwen2")
_LALAMO = Format(
    module="lalamo_folder",
    title="a lalamo folder",
    grids="lalamo",
    library="lalamo",
    command="launch exec -- lalamo chat {place}",
)

FORMATS: dict[ExportTarget, Format] = {
    "lalamo": _LALAMO,
    "uzu": _LALAMO,
    "gguf": Format(
        module="gguf_file",
        title="GGUF, for llama.cpp",
        grids="gguf",
        folder="",
        library="gguf",
        command="llama-cli -m {place}/model.gguf",
        engine=Engine(name="llama.cpp", families_with_biases=_WITH_BIASES, caps_logits=True),
    ),
    "mlx": Format(
        module="mlx_folder",
        title="MLX, for mlx-lm",
        grids="mlx",
        library="mlx",
        command="mlx_lm.chat --model {place}",
        engine=Engine(name="mlx-lm", families_with_biases=_WITH_BIASES, caps_logits=False),
    ),
    "compressed-tensors": Format(
        module="compressed_tensors_folder",
        title="compressed-tensors, for vLLM and transformers",
        grids="compressed-tensors",
        library="transformers",
        command="vllm serve {place}",
    ),
    "safetensors": Format(
        module="plain_folder",
        title="Hugging Face safetensors of the dequantized weights",
        grids=None,
        library="transformers",
        command="python -c \"from transformers import pipeline; print(pipeline('text-generation', '{place}')('Hi'))\"",
    ),
}
