"""The settings of `qad.dataset`."""

from dataclasses import dataclass

from launcher.lane import setting

from ...inputs.data import DATA_HELP, Data
from ...inputs.models import MODEL_HELP, ModelSource


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelSource = setting(f"the teacher: {MODEL_HELP}")
    data: Data = setting(DATA_HELP, "builtin:prompts")
    samples: int = setting("sequences to make; fewer in the data gives a warning", 128, minimum=1)
    tokens: int = setting("tokens in a sequence, at most, its prompt included", 256, minimum=2)
    top_k: int = setting("log-probabilities kept at each position; answers are sampled from these", 64, minimum=1)
    temperature: float = setting("for sampling answers; 0 is greedy", 1.0, minimum=0)
    batch_size: int = setting("sequences in a batch, and in each stored file", 32, minimum=1)
    seed: int = setting("for sampling answers", 0, minimum=0)
