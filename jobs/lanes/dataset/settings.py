"""The settings of `qad.dataset`."""

from dataclasses import dataclass
from typing import Literal

from launcher.lane import setting

from ...inputs.data import DATA_HELP, Data
from ...inputs.models import MODEL_HELP, ModelSource

# Enough to fill eight cards.
_LARGEST_AUTO_BATCH = 2048


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelSource = setting(f"the teacher: {MODEL_HELP}")
    data: Data = setting(DATA_HELP, "builtin:prompts")
    samples: int = setting("sequences to make; fewer in the data gives a warning", 128, minimum=1)
    tokens: int = setting("tokens in a sequence, at most, its prompt included", 256, minimum=2)
    mix_in: float = setting(
        "the share of the sequences that the teacher writes itself, in other languages and in code",
        0.0,
        minimum=0,
        maximum=0.9,
    )
    top_k: int = setting("log-probabilities kept at each position; answers are sampled from these", 64, minimum=1)
    temperature: float = setting("for sampling answers; 0 is greedy", 1.0, minimum=0)
    batch_size: Literal["auto"] | int = setting(
        "sequences in a batch, and in each stored file, at most; `auto` takes as many as fit", "auto", minimum=1
    )
    seed: int = setting("for sampling answers", 0, minimum=0)

    @property
    def largest_batch(self) -> int:
        """The batch size, with `auto` counted as its largest until the launcher chooses."""
        return _LARGEST_AUTO_BATCH if self.batch_size == "auto" else self.batch_size
