"""What a model and its original write after the same prompts, for a person to compare."""

from collections.abc import Mapping, Sequence

import numpy as np
from lalamo import LanguageModel

from ...model.forward import Network
from ...model.generation import GREEDY, Prompt, Rollouts
from ...model.sequences import Sequences

# An answer has at most this many tokens, and plain text is continued after this many.
_ANSWER_TOKENS = 48
_OPENING_TOKENS = 32


def prompt_of(row: Sequences) -> np.ndarray:
    """The prompt of the one chat in `row`, or the opening of its plain text."""
    start, length = int(row.starts[0]), int(row.lengths[0])
    return row.tokens[0, : start if start > 1 else max(1, min(_OPENING_TOKENS, length // 2))]


def greedy_rollouts(network: Network, prompts: int, tokens: int, stop_ids: tuple[int, ...] = ()) -> Rollouts:
    return Rollouts(network, prompts, tokens, GREEDY, stop_ids, with_targets=False)


def answers_side_by_side(
    networks: Mapping[str, Network], prompts: Sequence[np.ndarray], model: LanguageModel, most_tokens: int
) -> list[dict[str, str]]:
    """For each prompt, its text and each network's greedy answer. `model` gives the tokenizer and the stop tokens."""
    decode, stop_ids = model.token_codec.tokenizer.decode, model.config.generation_config.stop_token_ids
    rows = [{"prompt": decode(prompt.tolist()).strip()} for prompt in prompts]
    tokens = min(most_tokens, max(map(len, prompts)) + _ANSWER_TOKENS)
    for name, network in networks.items():
        answers = greedy_rollouts(network, len(prompts), tokens, stop_ids).answers(
            map(Prompt._make, enumerate(prompts))
        )
        for row, prompt, answer in zip(rows, prompts, answers, strict=True):
            row[name] = decode(answer.tokens[len(prompt) :][:_ANSWER_TOKENS])
    return rows
