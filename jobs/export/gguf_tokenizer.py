"""A tokenizer.json in llama.cpp's terms. That has its own code for each kind of tokenizer, so not all can be said."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

from launcher.lane import LaneError

type _Json = Mapping[str, Any]
# As in `gguf.TokenType`.
type TokenKind = Literal["NORMAL", "UNKNOWN", "CONTROL", "USER_DEFINED", "UNUSED", "BYTE"]

_SPACE = "\u2581"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_CONTRACTION_OR_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
_SIGNS, _BLANKS = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp's name for each way to split text before byte-level BPE, by the steps that `_splits` finds.
_SPLITTERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (rf"{_CONTRACTION_OR_WORD}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_BLANKS}",): "llama-bpe",
    (rf"{_CONTRACTION_OR_WORD}|\p{{N}}|{_SIGNS}[\r\n]*|{_BLANKS}",): "qwen2",
    (rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|{_BLANKS}",): "tekken",
}


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    tokens: list[str]
    kinds: list[TokenKind]
    # For byte-level BPE: llama.cpp's name for how text is split first, and the merges. SentencePiece has None.
    splitter: str | None
    merges: list[str] = field(default_factory=list)
    # For SentencePiece, which always makes the token with the highest score next.
    scores: list[float] = field(default_factory=list)
    adds_space: bool = False
    # How many pairs of tokens llama.cpp would join, and the tokenizer would not.
    unlisted_merges: int = 0


def read_vocabulary(tokenizer_json: str, rows: int) -> Vocabulary:
    """The vocabulary of a model whose embedding table has `rows`. Refuses one that llama.cpp would use differently."""
    whole = json.loads(tokenizer_json)
    if (
        (model := whole["model"])["type"] != "BPE"
        or model.get("continuing_subword_prefix")
        or model.get("end_of_word_suffix")
    ):
        _refuse("its `model` is not plain BPE")
    steps = [*_steps(whole["normalizer"], "normalizers"), *_steps(whole["pre_tokenizer"], "pretokenizers")]
    is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
    tokens = [f"[PAD{row}]" for row in range(rows)]
    kinds: list[TokenKind] = ["UNUSED"] * rows
    # A token past the table's end, such as Gemma 3's for images, is one that the text model can neither read nor write.
    for row, text, kind in _entries(whole, is_byte_level):
        if row < rows:
            tokens[row], kinds[row] = text, kind
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if is_byte_level:
        if (splitter := _SPLITTERS.get(tuple(_splits(steps)))) is None:
            _refuse("its `normalizer` and `pre_tokenizer` are not those of Llama 3, Qwen, Mistral, SmolLM or GPT-2")
        return Vocabulary(tokens=tokens, kinds=kinds, splitter=splitter, merges=list(map(" ".join, pairs)))
    is_known = all(_is_sentencepiece(step, model["vocab"]) for step in steps)
    if not model.get("byte_fallback") or not any(map(_marks_spaces, steps)) or not is_known:
        _refuse("it is neither byte-level BPE nor SentencePiece with `byte_fallback`")
    for piece in (piece for step in steps for piece in _whole_pieces(step) if model["vocab"][piece] < rows):
        if kinds[row := model["vocab"][piece]] == "NORMAL":
            tokens[row], kinds[row] = piece.replace(_SPACE, " "), "USER_DEFINED"
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(pairs)))}
    scores = [-float(ranks.get(token, len(pairs))) for token in tokens]
    adds_space = any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)
    unlisted = _unlisted_merges({token for token, kind in zip(tokens, kinds, strict=True) if kind == "NORMAL"}, pairs)
    return Vocabulary(
        tokens=tokens, kinds=kinds, splitter=None, scores=scores, adds_space=adds_space, unlisted_merges=unlisted
    )


def _refuse(why: str) -> NoReturn:
    raise LaneError(f"llama.cpp would split text into other tokens than its tokenizer.json: {why}. Use another target.")


def _steps(config: _Json | None, key: str) -> Iterator[_Json]:
    if config and config["type"] == "Sequence":
        for step in config[key]:
            yield from _steps(step, key)
    elif config:
        yield config


def _splits(steps: list[_Json]) -> Iterator[str]:
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                yield from ["words"] * step.get("use_regex", True)
            case {"type": "Digits", "individual_digits": True}:
                yield "digits"
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                yield pattern
            # Qwen has this. llama.cpp leaves it out, and typed text is in that form already.
            case {"type": "NFC"}:
                pass
            case _:
                yield step["type"]


def _marks_spaces(step: _Json) -> bool:
    is_replacement = step.get("pattern") == {"String": " "} and step.get("content") == _SPACE
    return is_replacement or (step.get("replacement") == _SPACE and not step.get("split"))


def _is_sentencepiece(step: _Json, vocabulary: Collection[str]) -> bool:
    # Gemma splits at spaces, of which none is left by then.
    is_idle = step["type"] == "Split" and step["pattern"] == {"String": " "}
    # The second is how transformers adds the first space to a text that begins with one.
    adds_space = step.get("prepend") == _SPACE or step.get("pattern") == {"Regex": rf"\A{_SPACE}"}
    keeps_pieces = (pieces := _whole_pieces(step)) and all(piece in vocabulary for piece in pieces)
    return bool(_marks_spaces(step) or adds_space or is_idle or keeps_pieces)


def _whole_pieces(step: _Json) -> list[str]:
    """transformers turns the user-defined pieces of a tokenizer.model into a step that splits at each of them."""
    pattern = step["pattern"].get("Regex", "") if step.get("behavior") == "Isolated" else ""
    return [re.sub(r"(?s)\\(.)", r"\1", piece) for piece in re.findall(r"(?s)(?:\\.|[^|])+", pattern)]


def _entries(whole: _Json, is_byte_level: bool) -> Iterator[tuple[int, str, TokenKind]]:
    """Each token's id, text and kind. A later entry replaces an earlier one."""
    vocabulary = whole["model"]["vocab"]
    for text, row in vocabulary.items():
        yield row, text, "BYTE" if not is_byte_level and _BYTE.fullmatch(text) else "NORMAL"
    for added in whole["added_tokens"]:
        text = added["content"]
        if added["special"]:
            yield added["id"], text, "UNKNOWN" if text == whole["model"].get("unk_token") else "CONTROL"
        elif is_byte_level or not (_SPACE in text or _BYTE.fullmatch(text)):
            yield added["id"], text, "USER_DEFINED"
        # llama.cpp finds user-defined tokens before it marks the spaces. Unless it is `normalized`, merges make it.
        elif added["normalized"] or text not in vocabulary:
            yield added["id"], text.replace(_SPACE, " "), "USER_DEFINED"


def _unlisted_merges(vocabulary: Collection[str], pairs: list[list[str]]) -> int:
    """SentencePiece joins any two tokens that make a third. A tokenizer trained otherwise lists fewer pairs."""
    listed = set(map(tuple, pairs))
    splits = ((token[:cut], token[cut:]) for token in set(map("".join, pairs)) for cut in range(1, len(token)))
    return sum(split[0] in vocabulary and split[1] in vocabulary and split not in listed for split in splits)
