"""Recognizing the form of a row by its keys: text, a chat in one of its spellings, or token ids."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from .messages import USUAL_KEYS, from_json, parse_message, parse_tools
from .records import BadRow, Chat, Message, Opening, Record
from .token_rows import TOKEN_KEYS, parse_tokens

# Each of these makes a form. If a row has several, the first is read.
CONTENT_KEYS = (
    "messages",
    "text",
    "prompt",
    "conversations",
    "conversation",
    "instruction",
    "input_ids",
    "text_to_continue",
)
_CHAT_KEYS = ("system", "system_prompt", "history", "tools", "functions", "chat_template_kwargs")
KNOWN_KEYS = (*CONTENT_KEYS, *_CHAT_KEYS, *TOKEN_KEYS, "completion", "input", "context", "output", "response")

# Keys that describe a row and hold none of its content. The empty one is the index that pandas writes to a CSV file.
_METADATA = re.compile(
    r"|(.*_)?(id|idx|index|uuid|hash|url|date|time|timestamp|source|category|language|lang|score|count|length)"
    r"|meta|metadata|split|license|dataset|model|created(_at)?|__index_level_\d+__",
    re.I,
)
_FORMS = '{"text": ...}, {"prompt": ..., "completion": ...} or {"messages": [{"role": ..., "content": ...}]}'


class RowParser:
    """Turns rows into records, and remembers what it had to leave unused. `column` names the key to read."""

    def __init__(self, column: str | None) -> None:
        self._column = column
        self.unused_keys: set[str] = set()
        self.unusual_message_keys: set[str] = set()
        self.notes: set[str] = set()

    def parse(self, row: object) -> Record:
        if isinstance(row, BadRow):
            raise row
        if isinstance(row, str) and self._column is None:
            row = {"text": row}
        if not isinstance(row, dict):
            raise BadRow(f"it must be {_FORMS}.")
        # Keys are taken out of this as they are used.
        rest = {key: value for key, value in self._chosen(row).items() if value is not None}
        record = self._record(rest, row)
        try:
            (record if isinstance(record, str) else json.dumps(vars(record), ensure_ascii=False)).encode()
        except UnicodeEncodeError:
            raise BadRow("it holds half of a character (a lone surrogate, such as \\ud83d). Remove that.") from None
        except TypeError as error:
            raise BadRow(f"a chat may hold only what JSON can ({error}). Store that value as text.") from None
        self.unused_keys |= {key for key, value in rest.items() if _is_content(key, value)}
        if isinstance(record, Chat):
            keys = {key for each in record.messages for key in each if not _METADATA.fullmatch(key)}
            self.unusual_message_keys |= keys.difference(USUAL_KEYS)
        return record

    def _chosen(self, row: dict[str, Any]) -> dict[str, Any]:
        """The row with its `column` under the usual key, and with only the other keys that go with that."""
        if self._column is None:
            return row
        if self._column not in row:
            raise BadRow(f"it has no {self._column!r}, only {_listed(row)}. Correct `column`.")
        value = row[self._column]
        if self._column == "input_ids":
            return {key: row.get(key) for key in TOKEN_KEYS}
        if isinstance(value, list) and value and isinstance(value[0], int):
            return {"input_ids": value, "attention_mask": row.get("attention_mask")}
        if isinstance(value, list) or (self._column in ("messages", "conversations") and _is_json_list(value)):
            return {"messages": value} | {key: row.get(key) for key in _CHAT_KEYS}
        return {"text": value}

    def _record(self, rest: dict[str, Any], row: dict[str, Any]) -> Record:
        form = next((key for key in CONTENT_KEYS if rest.get(key) not in (None, "", [])), None)
        if form is None and rest.get("prompt") == "":
            form = "prompt"
        match form:
            case "text":
                return _string(rest.pop("text"), self._column or "text")
            case "text_to_continue":
                return Opening(_string(rest.pop(form), form))
            case "input_ids":
                return parse_tokens(lambda key: rest.pop(key, None), self.notes)
            case "prompt":
                messages = _turns(rest.pop("prompt"), "prompt", "user")
                return _chat(messages + _turns(rest.pop("completion", None), "completion", "assistant"), rest)
            case "instruction":
                parts = rest.pop("instruction"), _take(rest, "input", "context")
                prompt = "\n".join(_string(part, "instruction and input") for part in parts if part)
                answer = _turns(_take(rest, "output", "response", "completion"), "output", "assistant")
                return _chat([{"role": "user", "content": prompt}, *answer], rest)
            case str():
                return _chat(_messages(rest.pop(form), form), rest)
        if self._column is not None or "text" in row:
            return ""
        raise BadRow(f"it must be {_FORMS}. It has {_listed(row)}. {_advice(row)}")


def _chat(messages: list[Message], rest: dict[str, Any]) -> Chat:
    """Adds what the row holds beside its messages: a system prompt, earlier turns, tools and template options."""
    opening = messages[:1] if messages[0]["role"] == "system" else []
    messages = messages[len(opening) :]
    for key in ("system", "system_prompt"):
        if rest.get(key) and (not opening or opening[0]["content"] == rest[key]):
            opening = opening or [parse_message({"role": "system", "content": rest[key]})]
            del rest[key]
    messages = [*opening, *_history(rest.pop("history", None)), *messages]
    if len(messages) == 1 and messages[0]["role"] == "assistant":
        raise BadRow("it has an answer with nothing before it. Add the user's message.")
    options = from_json(rest.pop("chat_template_kwargs", None), '"chat_template_kwargs"') or {}
    if not isinstance(options, dict):
        raise BadRow('"chat_template_kwargs" must be an object, as in {"enable_thinking": false}.')
    return Chat(tuple(messages), parse_tools(_take(rest, "tools", "functions")), options)


def _history(value: object) -> list[Message]:
    messages = []
    turns = from_json(value, '"history"') or []
    for turn in turns if isinstance(turns, list) else [None]:
        match turn:
            case [str(prompt), str(answer)]:
                messages += [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
            case dict():
                messages.append(parse_message(turn))
            case _:
                raise BadRow('"history" must be a list of [prompt, answer] pairs.')
    return messages


def _turns(value: object, key: str, role: str) -> list[Message]:
    """A prompt or an answer, which is either the text of one message or a list of messages."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    return [] if value in (None, []) else _messages([value] if isinstance(value, dict) else value, key)


def _messages(value: object, key: str) -> list[Message]:
    messages = from_json(value, f'"{key}"')
    if not isinstance(messages, list) or not messages:
        kinds = "a list of messages" if key in ("messages", "conversations") else "a string or a list of messages"
        raise BadRow(f'"{key}" must be {kinds}.')
    return list(map(parse_message, messages))


def _take(rest: dict[str, Any], *keys: str) -> Any:
    """Removes and returns the first of these keys that the row has."""
    return next((rest.pop(key) for key in keys if key in rest), None)


def _string(value: object, key: str) -> str:
    if not isinstance(value, str):
        raise BadRow(f'"{key}" must be a string, and is {str(value)[:40]}.')
    return value


def _is_json_list(value: object) -> bool:
    return isinstance(value, str) and value.startswith("[")


def _is_content(key: str, value: object) -> bool:
    is_number = type(value) in (int, float) or (isinstance(value, str) and re.fullmatch(r"[-+\d.eE]*", value))
    return not is_number and value not in ([], {}) and not _METADATA.fullmatch(key)


def _advice(row: dict[str, Any]) -> str:
    """Recommends `column` only for a key with which this row can really be read."""
    usable = []
    for key, value in row.items():
        with suppress(BadRow):
            if _is_content(key, value) and RowParser(key).parse(row):
                usable.append(key)
    if not usable:
        return "Rewrite it in one of those forms."
    longest = max(usable, key=lambda key: len(str(row[key])))
    return f"Rename its keys, or to read one alone, write the data as [{{source: FILE, column: {longest}}}]."


def _listed(keys: Iterable[str]) -> str:
    return ", ".join(keys) or "no keys"
