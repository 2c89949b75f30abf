"""A lalamo model as lm-evaluation-harness wants one: it scores continuations, and writes greedy ones."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import batched
from typing import Any

import numpy as np
from lalamo import LanguageModel
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from launcher.lane import Context, LaneError

from ...data.tokenizing import leading_ids
from ...model.forward import Network
from ...model.generation import GREEDY, Prompt, Rollouts
from ...model.scoring import compare
from ...model.sequences import Sequences
from ...runtime.mesh import batch_rows
from ...tokens.reading import keep_text_whole
from .settings import Settings

# Rows are padded to a power of two, from this one up, so that few programs are compiled.
_NARROWEST = 64

# The ids of a context, and of its continuation.
type _Pair = tuple[list[int], list[int]]


class HarnessModel(TemplateLM):  # type: ignore[misc]
    def __init__(self, model: LanguageModel, network: Network, settings: Settings, context: Context) -> None:
        super().__init__()
        keep_text_whole(model.token_codec.tokenizer)
        self._codec, self._stop_ids = model.token_codec, model.config.generation_config.stop_token_ids
        self._network, self._tokens, self._context = network, settings.tokens, context
        self._rows, self._leading = batch_rows(network.sharding, settings.batch_size), leading_ids(model.token_codec)
        # How many requests lost the start of their context.
        self.shortened = 0

    @property
    def eot_token_id(self) -> int:
        if not self._stop_ids:
            raise LaneError(
                "this task needs an end-of-text token. Give the model's config an eos_token_id.", key="model"
            )
        return int(self._stop_ids[0])

    @property
    def prefix_token_id(self) -> int:
        """What stands before a text that has no context."""
        return self._leading[0] if self._leading else self.eot_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> list[int]:
        return [*(() if add_special_tokens is False else self._leading), *self._codec.encode_text(string)]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[object, list[int], list[int]]], **_: object
    ) -> list[tuple[float, bool]]:
        return self._score([(context, continuation) for _, context, continuation in requests])

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> Iterable[_Pair]:
            ids = self.tok_encode(text, add_special_tokens=False)
            return map(make_disjoint_window, get_rolling_token_windows(ids, self.prefix_token_id, self._tokens - 1, 1))

        by_text = [list(windows(request.args[0])) for request in requests]
        scores = iter(self._score([window for of_text in by_text for window in of_text]))
        return [sum(next(scores)[0] for _ in of_text) for of_text in by_text]

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        options = [normalize_gen_kwargs(request.args[1]) for request in requests]
        if any(each.get("do_sample") for each in options):
            raise LaneError("a task asks for sampled answers, and this lane is greedy. Leave it out.", key="tasks")
        by_width = defaultdict(list)
        for index, (request, each) in enumerate(zip(requests, options, strict=True)):
            ids = self._fitted(self.tok_encode(request.args[0]) or [self.prefix_token_id], each["max_gen_toks"])
            by_width[self._width(len(ids) + each["max_gen_toks"])].append(Prompt(index, np.array(ids, np.int32)))
        texts: dict[int, str] = {}
        for width, prompts in by_width.items():
            rollouts = Rollouts(self._network, self._rows, width, GREEDY, self._stop_ids, with_targets=False)
            for (index, prompt), answer in zip(prompts, rollouts.answers(prompts), strict=True):
                written = answer.tokens[len(prompt) :][: options[index]["max_gen_toks"]]
                texts[index] = self._codec.tokenizer.decode([each for each in written if each not in self._stop_ids])
                for ending in filter(None, options[index]["until"]):
                    texts[index] = texts[index].partition(ending)[0]
                self._context.progress("answering", len(texts), len(requests))
        return [texts[index] for index in range(len(requests))]

    def _width(self, tokens: int) -> int:
        return min(self._tokens, max(_NARROWEST, 1 << (tokens - 1).bit_length()))

    def _fitted(self, context: list[int], following: int) -> list[int]:
        """The end of a context that leaves room for this many more tokens."""
        if (room := self._tokens - following) < 1:
            raise LaneError(f"an answer takes {following} tokens, which leaves no context. Raise it.", key="tokens")
        self.shortened += len(context) > room
        return context[-room:]

    def _score(self, pairs: Sequence[_Pair]) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether greedy decoding would have written it."""
        contexts = [self._fitted(context or [self.prefix_token_id], len(rest)) for context, rest in pairs]
        rows = [context + rest for context, (_, rest) in zip(contexts, pairs, strict=True)]
        # The longest go first, so that a lack of memory shows at once.
        order, results = sorted(range(len(rows)), key=lambda index: -len(rows[index])), {}
        for batch in self._context.track("scoring", list(batched(order, self._rows))):
            width = self._width(len(rows[batch[0]]))
            tokens = np.array([rows[index] + [0] * (width - len(rows[index])) for index in batch], np.int32)
            lengths, starts = (np.array([len(each[index]) for index in batch], np.int32) for each in (rows, contexts))
            sequences = Sequences(tokens, lengths, starts, np.zeros_like(starts))
            for index, scores in zip(
                batch, compare(None, self._network, [sequences], self._rows, width)[0], strict=True
            ):
                results[index] = -float(scores.loss.sum(dtype=np.float64)), bool(scores.is_first_choice.all())
        return [results[index] for index in range(len(rows))]
