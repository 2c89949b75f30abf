"""The settings of `eval`."""

from dataclasses import dataclass

from launcher.lane import setting

from ...inputs.data import DATA_HELP, Data
from ...inputs.models import MODEL_HELP, ModelSource


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelSource = setting(MODEL_HELP)
    original: ModelSource = setting("the model to compare it with, given the same way")
    data: Data = setting(DATA_HELP, "builtin:heldout")
    samples: int = setting("sequences to score, at most", 32, minimum=1)
    tokens: int = setting("tokens in a sequence, at most", 512, minimum=2)
    batch_size: int = setting("sequences in a batch; it changes memory and speed only", 4, minimum=1)
    held_out_from: Data | None = setting("the training data; `data` is refused if it repeats much of that", None)
