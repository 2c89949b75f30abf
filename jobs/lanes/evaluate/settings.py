"""The settings of `eval`."""

from dataclasses import dataclass

from launcher.lane import setting

from ...inputs.data import DATA_HELP, Data
from ...inputs.models import MODEL_HELP, ModelSource

# The files that the lane may write.
SOURCES_FILE, ANSWERS_FILE = "sources.json", "answers.json"

NEEDS_ANSWERS = (
    "it has prompts with no answers, and a model's perplexity on its own answers says nothing. "
    "Give `original`, to write them, or use chats that have answers."
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelSource = setting(MODEL_HELP)
    original: ModelSource | None = setting("the model to compare it with; with none, there is only perplexity", None)
    data: Data = setting(DATA_HELP, "builtin:heldout")
    samples: int = setting("sequences to score, at most", 32, minimum=1)
    tokens: int = setting("tokens in a sequence, at most", 512, minimum=2)
    batch_size: int = setting("sequences in a batch; it changes memory and speed only", 4, minimum=1)
    answers: int = setting("prompts that both models answer greedily, for the report", 0, minimum=0, maximum=64)
    held_out_from: Data | None = setting("the training data; `data` is refused if it repeats much of that", None)
