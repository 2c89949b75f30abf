"""What a data source yields, whatever its file format: texts, chats, openings and rows of token ids."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

# As transformers' chat templates take it: "role", "content", and any other keys, such as "tool_calls".
type Message = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    """A conversation. A last message from the assistant is the answer. If there is none, the model generates one."""

    messages: tuple[Message, ...]
    # The JSON schemas of the tools that the model may call.
    tools: list[Any] | None = None
    # Further variables for the chat template, such as `enable_thinking`.
    template_options: dict[str, Any] = field(default_factory=dict)

    @property
    def is_answered(self) -> bool:
        return bool(self.messages[-1]["role"] == "assistant")


@dataclass(frozen=True)
class Tokens:
    """A row that is already tokenized. `start` is the first token that is scored: at least 1, and below `len(ids)`."""

    ids: list[int]
    start: int = 1


@dataclass(frozen=True)
class Opening:
    """The start of a plain text, which the model continues with no chat template."""

    text: str


type Record = str | Chat | Tokens | Opening


def is_prompt(record: Record) -> bool:
    """Whether the model has to write the rest of it."""
    return isinstance(record, Opening) or (isinstance(record, Chat) and not record.is_answered)


@dataclass(frozen=True)
class PlainText:
    """One text that may be too long for memory, in consecutive pieces. They can be read once."""

    pieces: Iterable[str]


@dataclass(frozen=True)
class Document:
    # Where it is, for messages, as in "chats.jsonl, line 3".
    location: str
    content: Record | PlainText


class BadRow(Exception):
    """Says, in whole sentences, why one row cannot be used. The rows after it can still be read."""


# A row as its file holds it, after its location. A row that could not be decoded is a `BadRow`.
type RawRow = tuple[str, object]
