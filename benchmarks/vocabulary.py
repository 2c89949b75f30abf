"""Gives a random model's tokenizer the make-up of a real one, so that it takes as long to read."""

import json
from itertools import chain, islice, product
from pathlib import Path

# Control characters, as a byte-level tokenizer spells them. No text of the benchmarks has any.
_UNUSED_BYTES = [chr(256 + byte) for byte in range(14, 32)]


def merge_filler_tokens(folder: Path) -> None:
    """Turns the added tokens that fill up the vocabulary into ordinary ones, each with a merge.

    Real models have a few hundred added tokens. transformers takes many seconds over a hundred thousand.
    """
    tokenizer = json.loads((file := folder / "tokenizer.json").read_bytes())
    fillers = [token["id"] for token in tokenizer["added_tokens"] if not token["special"]]
    tokenizer["added_tokens"] = [token for token in tokenizer["added_tokens"] if token["special"]]
    words = map("".join, chain.from_iterable(product(_UNUSED_BYTES, repeat=length) for length in range(2, 6)))
    for token_id, word in zip(fillers, islice(words, len(fillers)), strict=True):
        tokenizer["model"]["vocab"][word] = token_id
        tokenizer["model"]["merges"].append([word[:-1], word[-1]])
    file.write_text(json.dumps(tokenizer))
