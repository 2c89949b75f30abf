"""The settings of `qad.train`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from launcher.lane import setting

from ...inputs.models import ModelSource


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelSource = setting("the student: a `quantize` or `yaqa.quantize` output")
    data: Path = setting("a `qad.dataset` output")
    original: ModelSource | None = setting(
        "the student's own unquantized model; with it, matrices are refitted first", None
    )
    sketch: Path | None = setting(
        "the output of a step that keeps a sketch, so that the refit uses YAQA and not LDLQ", None
    )
    refit_samples: int = setting("sequences to refit on, at most; 0 leaves the refit out", 256, minimum=0)
    candidates: int = setting("grids that each group tries when it is rounded again", 16, minimum=1, maximum=256)
    validation: Path | None = setting("a `qad.dataset` output; by default the last tenth of `data`", None)
    validation_samples: int = setting("sequences to validate on, at most", 32, minimum=1)
    validations: int = setting("times to validate after the start, evenly spaced", 4, minimum=1)
    steps: int = setting("optimizer steps; 0 only refits", 200, minimum=0)
    batch_size: int = setting("sequences in each optimizer step", 4, minimum=1)
    microbatch_size: Literal["auto"] | int = setting("sequences at once; changes only memory and speed", 4, minimum=1)
    learning_rate: float = setting("Adam's peak rate for the weights, in quantization steps", 0.001, minimum=0)
    scale_learning_rate: float = setting("the peak rate for scales, as a share of each scale", 0.0003, minimum=0)
    zero_point_learning_rate: float = setting("the peak rate for zero points, in quantization steps", 0.001, minimum=0)
    norm_learning_rate: float = setting("the peak rate for norm gains, as a share of each gain", 0.0003, minimum=0)
    hidden_weight: float = setting("of a second loss, on each layer's output; it needs `original`", 0.0, minimum=0)
    checkpoint_seconds: float = setting(
        "time between checkpoints; a task told to stop also saves one", 300, minimum=0, affects_result=False
    )
    seed: int = setting("for the order of the data and the master weights' start", 0, minimum=0, maximum=2**31 - 1)

    @property
    def refits(self) -> bool:
        return self.original is not None and self.refit_samples > 0

    @property
    def rates(self) -> tuple[float, float, float, float]:
        """The peak learning rates, in the order of `Rates`."""
        return self.learning_rate, self.scale_learning_rate, self.zero_point_learning_rate, self.norm_learning_rate

    @property
    def rows_at_once(self) -> int:
        """The microbatch size, with `auto` counted as the whole batch until the launcher chooses."""
        return self.batch_size if self.microbatch_size == "auto" else min(self.microbatch_size, self.batch_size)
