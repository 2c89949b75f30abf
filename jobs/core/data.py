"""From any kind of data source to finished rows of tokens."""

from pathlib import Path

import numpy as np
from lalamo import LanguageModel
from lalamo.modules import Decoder

from launcher.lane import Context

from .dataset_store import Dataset
from .model import vocabulary_digest
from .sequences import Sequences, tokenize
from .teacher import Sampling, roll_out

_ROLLOUT_BATCH = 32
_ROLLOUT_SAMPLING = Sampling(top_k=64, temperature=1.0, seed=0)


def read_sequences(path: Path, model: LanguageModel, samples: int, tokens: int) -> Sequences:
    """At most `samples` rows, `tokens` wide. Prompts are still unanswered."""
    if not path.is_dir():
        return tokenize(path, model.token_codec, samples, tokens)
    dataset = Dataset(path, vocabulary_digest(model))
    stored = dataset.sequences(range(min(samples, len(dataset))))
    lengths = np.minimum(stored.lengths, tokens)
    # A prompt that is cut short here must not pass for one that still needs its answer.
    cut = np.pad(stored.tokens, ((0, 0), (0, tokens)))[:, :tokens]
    return Sequences(cut, lengths, np.minimum(stored.starts, lengths - 1))


def batches(samples: range, batch_size: int) -> list[range]:
    return [samples[offset : offset + batch_size] for offset in range(0, len(samples), batch_size)]


def answered(
    sequences: Sequences, samples: range, model: LanguageModel, decoder: Decoder, context: Context
) -> Sequences:
    """Those rows of `sequences`, with the model's own answers to the prompts among them."""
    if not sequences[samples].unanswered.any():
        return sequences[samples]
    batch_size = min(_ROLLOUT_BATCH, len(samples))
    stop_ids = model.config.generation_config.stop_token_ids
    parts = [
        roll_out(decoder, sequences[rows], rows, batch_size, _ROLLOUT_SAMPLING, stop_ids, lambda _: None)[0]
        for rows in context.track("answering prompts", batches(samples, batch_size))
    ]
    return Sequences.concatenate(parts)
