"""Handing a Hugging Face folder's tokenizer, chat template and stop tokens to lalamo's importer."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from lalamo import ConfigMap, FileSpec, LanguageModelSpec

from launcher.lane import LaneError

# A base model has no chat template, and lalamo requires one. This one passes the text through.
_PLAIN_TEMPLATE = "{{ bos_token or '' }}{% for message in messages %}{{ message['content'] }}{% endfor %}"


@contextmanager
def with_tokenizer(spec: LanguageModelSpec, folder: Path) -> Iterator[LanguageModelSpec]:
    """Gives the spec with the tokenizer, template and stop tokens of `folder`. Import it inside the block."""
    yield spec if spec.vendor else replace(spec, configs=_config_map(folder))


def _config_map(folder: Path) -> ConfigMap:
    """Tells lalamo which of the optional files the folder has, and which chat template to use."""
    try:
        has_template = json.loads((folder / "tokenizer_config.json").read_bytes()).get("chat_template") is not None
    except (OSError, ValueError) as error:
        raise LaneError(f"cannot read tokenizer_config.json ({error}). Save the tokenizer into {folder}.") from None

    def optional(name: str) -> FileSpec | None:
        return FileSpec(name) if (folder / name).is_file() else None

    return ConfigMap(
        generation_config=optional("generation_config.json"),
        chat_template=None if has_template else optional("chat_template.jinja") or _PLAIN_TEMPLATE,
    )
