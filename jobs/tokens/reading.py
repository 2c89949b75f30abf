"""Reading a Hugging Face folder's tokenizer, chat template and stop tokens with transformers. It needs no lalamo."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from tokenizers import Tokenizer, models

from launcher.lane import LaneError

from ..inputs.completeness import read_json_object
from ..inputs.library import transformers
from .files import has_tokenizer
from .remembering import SavedTokens
from .saved_template import save_template
from .template import PLAIN_TEMPLATE, ChatRefused, ChatTemplate

# These change how transformers encodes special tokens, and a tokenizer.json cannot hold them.
_UNSAVED_SETTINGS = ("split_special_tokens", "sanitize_control_tokens")
_END_TOKEN_NAMES = ("eos_token", "eot_token")
_SAMPLE_TEXT = " Hello,  World's 12345 café\n\n\t猫 🙂 end. "


@dataclass(frozen=True)
class ModelTokens:
    tokenizer: Tokenizer
    template: ChatTemplate
    # The template that gives the same prompts in lalamo.
    saved_template: str
    stop_ids: tuple[int, ...]
    # What the user should know about how the files were read.
    notes: list[str]


def read_tokens(folder: Path, default_template: str = PLAIN_TEMPLATE) -> ModelTokens:
    """Raises LaneError unless lalamo can be made to give the same ids. A base model gets `default_template`."""
    loaded = _load(folder)
    tokenizer = _standalone(loaded, folder)
    notes = _restore_splitting(tokenizer, folder / "tokenizer.json")
    template = ChatTemplate(_template_sources(loaded, folder, default_template), dict(loaded.special_tokens_map))
    try:
        saved = save_template(template)
    except (ChatRefused, TemplateSyntaxError) as error:
        raise LaneError(
            f"the chat_template of {folder} fails on a simple chat: {str(error).rstrip('.')}. "
            "Put a template that works in chat_template.jinja."
        ) from None
    named = [template.special_tokens[name] for name in _END_TOKEN_NAMES if name in template.special_tokens]
    stop_ids = {*_declared_stop_ids(folder), *map(tokenizer.token_to_id, named), template.end_of_turn(tokenizer)}
    return ModelTokens(tokenizer, template, saved, tuple(sorted(each for each in stop_ids if each is not None)), notes)


def describe(folder: str, default_template: str = PLAIN_TEMPLATE) -> SavedTokens:
    """`read_tokens` for `remembering.saved_tokens`, which may call it in a child process."""
    tokens = read_tokens(Path(folder), default_template)
    template, stop_ids = asdict(tokens.template), list(tokens.stop_ids)
    return SavedTokens(tokens.tokenizer.to_str(), template, tokens.saved_template, stop_ids, tokens.notes)


def keep_text_whole(tokenizer: Tokenizer) -> None:
    """Turns off the settings, left from some training run, that would cut, pad or randomly split a text."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(tokenizer.model, models.BPE):
        tokenizer.model.dropout = None


def _load(folder: Path) -> Any:
    # Given no vocabulary, transformers makes up an empty one.
    if not has_tokenizer(folder):
        raise LaneError(f"{folder} has no tokenizer.json, tokenizer.model or vocab.json. Save the tokenizer there.")
    try:
        return transformers().AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # Each tokenizer class fails in its own way.
        reason = " ".join(str(error).split())
        if "trust_remote_code" in reason:
            reason = "`auto_map` in its config names code of its own, which is never run"
        raise LaneError(
            f"transformers cannot load the tokenizer of {folder} ({type(error).__name__}: {reason}). "
            "Correct tokenizer_config.json, or save the tokenizer there again."
        ) from None


def _standalone(loaded: Any, folder: Path) -> Tokenizer:
    """The tokenizer as lalamo will read it from a tokenizer.json."""
    for key in _UNSAVED_SETTINGS:
        if getattr(loaded, key, False):
            raise LaneError(f"lalamo cannot follow `{key}` in {folder / 'tokenizer_config.json'}. Set it to false.")
    if hasattr(loaded, "backend_tokenizer"):
        keep_text_whole(loaded.backend_tokenizer)
        tokenizer: Tokenizer = Tokenizer.from_str(loaded.backend_tokenizer.to_str())
        sample = _SAMPLE_TEXT.join(["", *loaded.special_tokens_map.values(), ""])
        try:
            if tokenizer.encode(sample).ids == loaded.encode(sample):
                return tokenizer
        except Exception as error:  # tokenizers raises no narrower type.
            raise LaneError(
                f"transformers reads the tokenizer of {folder} as a {type(loaded).__name__}, which fails on plain text "
                f"({error}). To use tokenizer.json as it is, set `tokenizer_class` in tokenizer_config.json to "
                "PreTrainedTokenizerFast."
            ) from None
    raise LaneError(
        f"the tokenizer_class of {folder}, {type(loaded).__name__}, encodes text with Python code that lalamo cannot "
        "run. Save the tokenizer as a tokenizer.json, with the class PreTrainedTokenizerFast."
    )


def _restore_splitting(tokenizer: Tokenizer, path: Path) -> list[str]:
    """Puts back the steps of the file's pre-tokenizer that a class of transformers 5 drops as it builds its own.

    GPT2Tokenizer drops SmolLM2's splitting at digits, for one. The model was trained with those steps.
    """
    steps = (read_json_object(path).get("pre_tokenizer") or {}).get("pretokenizers", []) if path.is_file() else []
    if len(steps) > 1 and tokenizer.pre_tokenizer and json.loads(tokenizer.pre_tokenizer.__getstate__()) == steps[-1]:
        tokenizer.pre_tokenizer = Tokenizer.from_file(str(path)).pre_tokenizer
        dropped = ", ".join(step["type"] for step in steps[:-1])
        return [f"`pre_tokenizer` in {path.name} is followed whole. AutoTokenizer drops {dropped}."]
    return []


def _template_sources(loaded: Any, folder: Path, default: str) -> dict[str, str]:
    sources = loaded.chat_template
    # Models that also read images keep theirs in this file, which transformers reads for a processor only.
    if not sources and (path := folder / "chat_template.json").is_file():
        sources = read_json_object(path).get("chat_template")
    if isinstance(sources, list):
        sources = {entry["name"]: entry["template"] for entry in sources}
    if not isinstance(sources, dict):
        sources = {"default": sources or default}
    if not isinstance(sources.get("default"), str):
        raise LaneError(
            f"the chat_template of {folder} has no text named 'default', only {', '.join(sources)}. "
            "Put the one to use in chat_template.jinja."
        )
    return {name: sources[name] for name in ("default", "tool_use") if name in sources}


def _declared_stop_ids(folder: Path) -> list[int]:
    """Every `eos_token_id` in the files. A config class's default is not one: it is an id of another vocabulary."""
    found = []
    for path in filter(Path.is_file, (folder / "config.json", folder / "generation_config.json")):
        config = read_json_object(path)
        for section in (config, config.get("text_config") or {}):
            value = section.get("eos_token_id")
            ids = value if isinstance(value, list) else [] if value is None else [value]
            if any(type(each) is not int for each in ids):
                raise LaneError(f"eos_token_id in {path} is {value!r}. Make it a token id or a list of them.")
            found += [each for each in ids if each >= 0]
    return found
