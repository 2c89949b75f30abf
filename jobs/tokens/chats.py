"""Turning a chat into the token ids that transformers gives it, and finding the answer among them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from lalamo import ChatCodec

from launcher.lane import LaneError

from ..inputs.records import Chat, Message
from .saved_template import load_template
from .template import MARKER, ChatRefused

# Keys that only tie a tool's result to its call. Most templates go by the order of the messages instead.
_LINKING_KEYS = ("tool_call_id", "name")


class ChatEncoder:
    """Its methods raise ChatRefused for a chat that the model cannot take."""

    def __init__(self, codec: ChatCodec, stop_ids: Iterable[int] = ()) -> None:
        config = codec.config
        self._codec, self._declared_stop_ids = codec, stop_ids
        self.template = load_template(config.prompt_template, config.bos_token, config.eos_token)

    def encode(self, chat: Chat) -> tuple[list[int], int]:
        """The ids, through the answer's end-of-turn token, and the index at which the answer begins."""
        if not chat.is_answered:
            ids = self._codec.encode_text(self._text(chat))
            return ids, len(ids)
        *before, answer = chat.messages
        prompt, whole = self._text(replace(chat, messages=tuple(before)), as_prompt=True), self._text(chat)
        if answer.get("tool_calls") and self._text_or_none(_answered(chat, _without(answer, "tool_calls"))) == whole:
            raise ChatRefused("the model's chat template leaves out the answer's tool_calls. Use a model with tools.")
        if self.template.is_plain:
            ids, end = self._codec.encode_text(prompt), self._codec.config.eos_token or ""
            return ids + self._codec.encode_text(whole[len(prompt) :] + end), len(ids)

        # What differs from the same chat with another answer is the answer's own text.
        other = self._text(_answered(chat, {"role": "assistant", "content": MARKER}))
        if other == whole:
            raise ChatRefused("the model's chat template leaves out the answer. Give the prompt alone.")
        if not whole.startswith(prompt):
            # The prompt has something that a finished chat lacks, such as an opening <think>.
            prompt = whole[: _shared_length(whole, other)]
        encoding = self._codec.tokenizer.encode(whole, add_special_tokens=False)
        ids, offsets = encoding.ids, encoding.offsets
        # A token that spans the end of the prompt belongs to the answer.
        start = _shared_length(ids, self._codec.encode_text(prompt))
        answer_end = len(whole) - _shared_length(whole[::-1], other[::-1])
        stops = [at for at in range(start, len(ids)) if ids[at] in self._stop_ids]
        # The answer may quote a stop token, and the template may add more after the one that ends the turn.
        closing = [at for at in stops if offsets[at][1] > answer_end]
        end_of_turn = (closing or stops[-1:] or [len(ids) - 1])[0]
        if start > end_of_turn:
            raise ChatRefused("its answer has no tokens. Give the prompt alone, for the model to answer.")
        return ids[: end_of_turn + 1], start

    def ignored(self, chat: Chat) -> Iterator[str]:
        """Names each kind of thing in the chat that has no effect on its text."""
        yield from (f"the option `{name}`" for name in chat.template_options if not self.template.mentions(name))
        variants = {"`tools`": replace(chat, tools=None)} if chat.tools else {}
        for message in chat.messages:
            role = message["role"]
            if role not in ("user", "assistant"):
                changed = (m | {"content": MARKER} if m["role"] == role else m for m in chat.messages)
                variants[f"the `{role}` messages"] = replace(chat, messages=tuple(changed))
            for key, value in message.items():
                if value and key not in ("role", "content") and not (role == "tool" and key in _LINKING_KEYS):
                    variants[f"`{key}`"] = replace(chat, messages=tuple(_without(m, key) for m in chat.messages))
        whole = self._text(chat) if variants else None
        yield from (name for name, variant in variants.items() if self._text_or_none(variant) == whole)

    @cached_property
    def _stop_ids(self) -> set[int | None]:
        tokenizer = self._codec.tokenizer
        eos = tokenizer.token_to_id(self._codec.config.eos_token or "")
        return {*self._declared_stop_ids, eos, self.template.end_of_turn(tokenizer)}

    def _text(self, chat: Chat, *, as_prompt: bool = False) -> str:
        """Follows the lalamo folder's own role names and defaults. In one that we converted, they change nothing."""
        config, messages, options = self._codec.config, list(chat.messages), chat.template_options
        if any(token.startswith("{'") for token in self.template.special_tokens.values()):
            raise LaneError("the model was converted with damaged special tokens. Import it again.", key="model")
        if config.default_system_prompt is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": config.default_system_prompt})
        if config.reasoning_config is not None:
            options = {config.reasoning_config.field_name: config.reasoning_config.field_value(None), **options}
        roles = {"system": config.system_role_name, "user": config.user_role_name}
        roles["assistant"] = config.assistant_role_name
        messages = [message | {"role": roles.get(message["role"], message["role"])} for message in messages]
        return self.template.render(messages, chat.tools, options, as_prompt=as_prompt or not chat.is_answered)

    def _text_or_none(self, chat: Chat) -> str | None:
        try:
            return self._text(chat)
        except ChatRefused:
            return None


def _answered(chat: Chat, answer: Message) -> Chat:
    return replace(chat, messages=(*chat.messages[:-1], answer))


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the longest prefix that both have."""
    differences = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
