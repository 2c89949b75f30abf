"""The settings of `yaqa.calibrate`."""

from dataclasses import dataclass
from typing import Literal

from launcher.lane import setting

from ...inputs.data import DATA_HELP, Data
from ...inputs.models import MODEL_HELP, ModelSource


@dataclass(frozen=True, kw_only=True)
class SketchSettings:
    """The settings that `yaqa.quantize` has too."""

    model: ModelSource = setting(MODEL_HELP)
    data: Data = setting(DATA_HELP, "builtin:prompts")
    samples: int = setting("sequences to calibrate on; fewer in the data is an error", 128, minimum=1)
    tokens: int = setting("tokens in a sequence, at most", 256, minimum=2)
    sketch: Literal["balanced", "b", "a", "ldlq"] = setting(
        "how the factors are estimated: token by token, as YAQA's Sketch B or A, or from the inputs alone", "balanced"
    )
    passes: int = setting("passes over the data, for Sketch A", 3, minimum=2)
    labels: Literal["signs", "sampled"] = setting("random signs on the whole softmax, or a draw from it", "signs")
    widest_output: int | None = setting("a matrix with more outputs gets no output factor", None, minimum=0)
    output_block: int | None = setting("a wider output factor keeps only diagonal blocks this wide", None, minimum=64)
    precision: Literal["float32", "bfloat16"] = setting("of the finished factors; sums are in float32", "float32")
    seed: int = setting("for the random labels", 0, minimum=0, maximum=2**31 - 1)
    batch_size: int = setting("sequences in a batch; it changes memory and speed only", 4, minimum=1)


@dataclass(frozen=True, kw_only=True)
class Settings(SketchSettings):
    layer_groups: Literal["auto"] | int = setting("sketch the layers in this many rounds, to save memory", 1, minimum=1)
    checkpoint_seconds: float = setting(
        "time between checkpoints; a task told to stop also saves one", 300, minimum=0, affects_result=False
    )

    @property
    def least_groups(self) -> int:
        """The number of layer groups, with `auto` counted as one until the launcher chooses."""
        return 1 if self.layer_groups == "auto" else self.layer_groups
