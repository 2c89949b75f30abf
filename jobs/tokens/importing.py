"""Handing a Hugging Face folder's tokenizer, chat template and stop tokens to lalamo's importer."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from lalamo import ConfigMap, FileSpec, LanguageModelSpec
from lalamo.models import GenerationConfig

from ..inputs.completeness import read_json_object
from .files import has_tokenizer
from .remembering import saved_tokens
from .saved_template import gives_same_prompts
from .template import ChatTemplate


@contextmanager
def with_tokenizer(spec: LanguageModelSpec, folder: Path) -> Iterator[LanguageModelSpec]:
    """Gives the spec with the tokenizer, template and stop tokens of `folder`. Import it inside the block.

    lalamo's importer reads files, so it gets temporary ones that hold what transformers made of the folder's.
    """
    # For a repository without a tokenizer, lalamo's registry names another one to take it from.
    if not has_tokenizer(folder) and spec.configs.tokenizer is not None and spec.configs.tokenizer.repo:
        yield spec
        return
    registered = spec.configs.chat_template
    tokens = saved_tokens(folder, registered if isinstance(registered, str) else None)
    template = ChatTemplate(**tokens.template)
    with tempfile.TemporaryDirectory() as scratch:

        def file(name: str, text: str) -> FileSpec:
            Path(scratch, name).write_text(text, encoding="utf-8")
            return FileSpec(str(Path(scratch, name)))

        special = {name: template.special_tokens.get(name) for name in ("bos_token", "eos_token")}
        generation = _generation_config(spec, tuple(tokens.stop_ids))
        configs = ConfigMap(
            model_config=spec.configs.model_config,
            tokenizer=file("tokenizer.json", tokens.tokenizer),
            tokenizer_config=file("tokenizer_config.json", json.dumps(special)),
            generation_config=(
                file("generation_config.json", json.dumps(generation)) if isinstance(generation, dict) else generation
            ),
            generation_params_overrides=spec.configs.generation_params_overrides,
            chat_template=tokens.saved_template,
        )
        yield _with_same_prompts(replace(spec, configs=configs), tokens.saved_template, template)


def _generation_config(spec: LanguageModelSpec, stop_ids: tuple[int, ...]) -> GenerationConfig | dict[str, Any]:
    """The model's settings for sampling, with all the stop tokens."""
    given = spec.configs.generation_config
    if isinstance(given, GenerationConfig):
        return replace(given, stop_token_ids=stop_ids)
    if given is not None and (path := spec.origin.resolve_file(given)).is_file():
        return read_json_object(path) | {"eos_token_id": list(stop_ids)}
    return GenerationConfig(stop_ids)


def _with_same_prompts(spec: LanguageModelSpec, saved: str, template: ChatTemplate) -> LanguageModelSpec:
    """Drops the role names and the default for thinking in lalamo's registry, where they would change a prompt."""
    roles = {"system": spec.system_role_name, "user": spec.user_role_name, "assistant": spec.assistant_role_name}
    if any(role != name for role, name in roles.items()) and not gives_same_prompts(saved, template, roles):
        spec = replace(spec, system_role_name="system", user_role_name="user", assistant_role_name="assistant")
    if (reasoning := spec.reasoning_config) is None:
        return spec
    for effort in (reasoning.default_reasoning_effort, *reasoning.reasoning_effort_to_field_value):
        options = {reasoning.field_name: reasoning.field_value(effort)}
        if gives_same_prompts(saved, template, options=options):
            return replace(spec, reasoning_config=replace(reasoning, default_reasoning_effort=effort))
    return replace(spec, reasoning_config=None)
