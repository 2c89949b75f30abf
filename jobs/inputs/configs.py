"""A Hugging Face config.json as transformers reads it: with its defaults filled in, and in today's spelling."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from launcher.lane import LaneError

from .child_process import ask_transformers
from .hub_assets import remembered
from .library import transformers

# These keep the text model's keys under `text_config`. In any other config, transformers ignores that key.
_WRAPPERS = ("gemma3", "gemma4", "muse_glimmer", "qwen3_5", "qwen3_5_moe")


@dataclass(frozen=True)
class Config:
    """The keys of the text model."""

    path: Path
    # The type of the whole model, which may hold the text model beside others.
    model_type: str
    values: Mapping[str, Any]

    def __getitem__(self, key: str) -> Any:
        if self.values.get(key) is None:
            raise LaneError(f"{self.path} gives no value for `{key}`. Add it.")
        return self.values[key]

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def size(self, key: str) -> int:
        if not isinstance(value := self[key], int) or value < 1:
            raise LaneError(f"{self.path} has `{key}`: {json.dumps(value)}. Make it a positive whole number.")
        return value

    def refuse(self, key: str, why: str) -> NoReturn:
        raise LaneError(
            f"{self.path} has `{key}`: {json.dumps(self.get(key))[:200]}, and {why}. The logits would not be those of "
            "transformers. Correct the key if it is wrong, or use another model."
        )


def resolve_config(path: Path) -> Config:
    """Importing transformers takes a second or more, so its answer is kept by the file's content."""
    question = ["config", 1, version("transformers"), path.read_bytes().hex()]
    whole: Any = remembered(question, lambda: ask_transformers("inputs.configs.read_with_transformers", str(path)))
    text = whole["text_config"] if whole["model_type"] in _WRAPPERS else whole
    tied = bool(whole.get("tie_word_embeddings") or text.get("tie_word_embeddings"))
    return Config(path, whole["model_type"], text | {"tie_word_embeddings": tied})


def read_with_transformers(path: str) -> dict[str, Any]:
    # As it is imported, transformers warns that PyTorch is missing.
    logging.disable(logging.WARNING)
    try:
        config = transformers().AutoConfig.from_pretrained(path, trust_remote_code=False, local_files_only=True)
        return dict(json.loads(config.to_json_string(use_diff=False)))
    except Exception as error:  # Each config class validates in its own way, and raises what it likes.
        raise LaneError(f"transformers cannot read {path}: {' '.join(str(error).split())} Correct that key.") from None
    finally:
        logging.disable(logging.NOTSET)
