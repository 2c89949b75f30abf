"""A model's chat templates, rendered by transformers."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer, models

from ..inputs.library import transformers
from ..inputs.records import Message

# A base model has no chat template, and lalamo requires one. This one passes the text through.
PLAIN_TEMPLATE = "{{ bos_token or '' }}{% for message in messages %}{{ message['content'] }}{% endfor %}"
# Stands for a message's text, in order to find where a template puts it.
MARKER = "Zq7markerZq7"


class ChatRefused(Exception):
    """The chat cannot be used with this model. The message is whole sentences."""


@dataclass(frozen=True)
class ChatTemplate:
    # By name. transformers uses "tool_use", if it is there, for a chat with tools, and otherwise "default".
    sources: dict[str, str]
    # The variables, such as `bos_token`, that the tokenizer gives to the templates.
    special_tokens: dict[str, str]

    @property
    def is_plain(self) -> bool:
        return self.sources["default"] == PLAIN_TEMPLATE

    def mentions(self, word: str) -> bool:
        return any(word in source for source in self.sources.values())

    def render(
        self,
        messages: Sequence[Message],
        tools: list[Any] | None = None,
        options: Mapping[str, Any] | None = None,
        *,
        as_prompt: bool,
    ) -> str:
        """The text of the chat. With `as_prompt`, it ends where the model's answer begins."""
        if reserved := sorted(self._reserved_names.intersection(options or ())):
            raise ChatRefused(f"{reserved[0]!r} is not a variable of the chat template. Remove that option.")
        variables = {**self.special_tokens, **(options or {})}
        try:
            text: str = self._renderer.apply_chat_template(
                list(messages), tools=tools, add_generation_prompt=as_prompt, tokenize=False, **variables
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise ChatRefused(f"the model's chat template refuses it ({error}).") from None
        return text

    def end_of_turn(self, tokenizer: Tokenizer) -> int | None:
        """The token with which the template closes the last answer, if it has one."""
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": MARKER}]
        try:
            after_answer = self.render(chat, as_prompt=False).partition(MARKER)[2]
        except ChatRefused:
            return None
        added = tokenizer.get_added_tokens_decoder()
        ids = tokenizer.encode(after_answer, add_special_tokens=False).ids
        markers = [each for each in ids if each in added and added[each].content.strip()]
        # A token that is not special, such as </answer>, is part of the answer if a special one follows it.
        return next(iter([each for each in markers if added[each].special] or markers[-1:]), None)

    @cached_property
    def _renderer(self) -> Any:
        """Rendering needs no vocabulary, and transformers would copy the real one."""
        empty = Tokenizer(models.BPE())
        return transformers().PreTrainedTokenizerFast(tokenizer_object=empty, chat_template=self.sources)

    @cached_property
    def _reserved_names(self) -> set[str]:
        """Options that would steer transformers instead of reaching the template."""
        arguments = inspect.signature(self._renderer.apply_chat_template).parameters
        return {*arguments, "messages", "conversations"} - {"documents"}
