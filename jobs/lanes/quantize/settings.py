"""The settings of `quantize`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from launcher.lane import setting

from ...inputs.models import MODEL_HELP, ModelSource
from ...targets import GgufType, Target


@dataclass(frozen=True, kw_only=True)
class LayerOverride:
    """One entry of `layers`: a pattern, and the fields of `NumberFormat` to change for the layers that match it."""

    match: str = setting("a pattern of layer names, as in `layers.[0-3].*` or Hugging Face's `*.down_proj`")
    bits: Literal[2, 3, 4, 5, 6, 8, 16] | None = None
    group_size: Literal[32, 64, 128] | None = None
    symmetric: bool | None = None
    hadamard: bool | None = None
    type: GgufType | None = None


@dataclass(frozen=True, kw_only=True)
class RoundingSettings:
    """The settings that `yaqa.quantize` has too."""

    model: ModelSource = setting(MODEL_HELP)
    target: Target = setting("the engine or format whose own grids the weights are rounded to", "lalamo")
    type: GgufType | None = setting("for `target: gguf`, in place of the next three; by default iq4_nl", None)
    bits: Literal[2, 3, 4, 5, 6, 8] = setting("bits in a code", 4)
    group_size: Literal[32, 64, 128] = setting("weights that share a scale", 32)
    symmetric: bool | None = setting("store no zero points; by default only at 8 bits", None)
    hadamard: bool | None = setting("rotate both sides of each matrix; by default for lalamo and uzu", None)
    layers: tuple[LayerOverride, ...] = setting("other formats for some layers, as in [{match: '*.up*', bits: 8}]", ())
    embedding_bits: Literal[4, 8, 16] = setting("for the embedding and the head; 16 leaves them as they are", 16)
    for_uzu: bool = setting("as `target: uzu`: refuse settings whose result uzu cannot take", False)
    damping: float = setting("added to the input factor's diagonal, as a share of its mean", 0.1, minimum=0)
    output_damping: float | None = setting("`damping` for the output factor; by default automatic", None, minimum=0)
    within_groups: bool = setting("feed errors back inside each group too, and search for its grid", True)
    candidates: int = setting("grids to try for each group; 1 is min-max alone", 16, minimum=1, maximum=256)
    reorder: bool = setting("round the weights that matter most first", True)

    @property
    def size_key(self) -> str | None:
        """The setting that names a size, if the lane is to meet one by choosing each matrix's format."""
        return None


@dataclass(frozen=True, kw_only=True)
class Settings(RoundingSettings):
    method: Literal["rtn", "ldlq", "yaqa"] | None = setting("by default the best that the sketch allows", None)
    sketch: Path | None = setting("a `yaqa.calibrate` output", None)
    size_mib: float | None = setting("allot bits and group sizes from the sketch, to fit this size", None, minimum=0)
    bits_per_weight: float | None = setting(
        "allot 2 to 8 bits and group sizes from the sketch, to fit this mean, scales included", None, minimum=0
    )
    batch_size: int | None = setting("matrices rounded at once; by default as memory allows", None, minimum=1)

    @property
    def size_key(self) -> str | None:
        return next((key for key in ("size_mib", "bits_per_weight") if getattr(self, key) is not None), None)
