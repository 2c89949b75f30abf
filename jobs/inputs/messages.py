"""Bringing one chat message, in OpenAI's, ShareGPT's or transformers' form, into transformers' form."""

import json
from typing import Any

from .records import BadRow, Message

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_OTHER_ROLE_NAMES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_ANSWER_KEYS = ("tool_calls", "reasoning_content", "reasoning", "thinking")
# The keys that chat templates commonly read.
USUAL_KEYS = ("role", "content", "name", "tool_call_id", *_ANSWER_KEYS)


def parse_message(raw: object) -> Message:
    raw = from_json(raw, "a message")
    if not isinstance(raw, dict):
        raise BadRow('each message must be an object, as in {"role": "user", "content": "..."}.')
    # Templates ask whether a key is there, so only `content` may be null.
    message = {key: value for key, value in raw.items() if value is not None or key == "content"}
    for theirs, ours in (("from", "role"), ("value", "content")):
        if theirs in message and message.get(ours) is None:
            message[ours] = message.pop(theirs)
    written_role = str(message.get("role")).strip().lower()
    message["role"] = _OTHER_ROLE_NAMES.get(written_role, written_role)
    if message["role"] not in _ROLES:
        found = f"One has {written_role[:40]!r}" if raw.get("role") or raw.get("from") else "One has none"
        raise BadRow(f'each message needs a "role" ({", ".join(_ROLES)}). {found}.')

    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if written_role == "function_call" and not calls:
        calls, message["content"] = message.get("content"), ""
    if calls := from_json(calls, "a tool call"):
        message["tool_calls"] = list(map(_tool_call, calls if isinstance(calls, list) else [calls]))

    if message.get("content") is not None:
        message["content"] = _content(message["content"], message["role"])
    elif message["role"] != "assistant" or not any(map(message.get, _ANSWER_KEYS)):
        raise BadRow(f'a message from the {message["role"]} has no "content". Add it, or remove the message.')
    return message


def parse_tools(raw: object) -> list[Any] | None:
    if not (tools := from_json(raw, '"tools"')):
        return None
    tools = [from_json(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow('"tools" must be a list of JSON schemas.')
    return tools


def from_json(value: object, what: str) -> Any:
    """Data sets often store a nested value as JSON text, since a table's column has one type."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise BadRow(f"{what} is text that is not JSON ({error}). Write it as JSON.") from None


def _tool_call(raw: object) -> dict[str, Any]:
    match from_json(raw, "a tool call"):
        case {"function": {"name": str()} as function} as call:
            outer = {key: value for key, value in call.items() if value is not None}
        case {"name": str()} as call:
            function = {key: value for key, value in call.items() if key not in ("id", "type")}
            outer = {"type": "function"} | {key: call[key] for key in ("id", "type") if call.get(key)}
        case _:
            raise BadRow('each tool call must be {"function": {"name": ..., "arguments": ...}}.')
    # OpenAI writes the arguments as JSON text. Templates expect an object, and would quote the text again.
    arguments = from_json(function.get("arguments"), f'"arguments" of the call to {function["name"]}')
    return outer | {"function": {**function, "arguments": {} if arguments is None else arguments}}


def _content(content: object, role: str) -> str:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    if role == "tool" and not (parts and all(isinstance(part, dict) and _is_part(part) for part in parts)):
        return json.dumps(content, ensure_ascii=False, default=str)
    # Most templates of text models take only a string, and the others join the parts like this.
    return "".join(map(_text_of_part, parts))


def _is_part(part: dict[str, Any]) -> bool:
    return str(part.get("type")).startswith((*_TEXT_PARTS, "image", "input_", "audio", "video"))


def _text_of_part(part: object) -> str:
    match part:
        case str():
            return part
        case {"text": str(text), **others} if others.get("type", "text") in _TEXT_PARTS:
            return text
        case {"type": str(kind)} if kind not in _TEXT_PARTS:
            raise BadRow(f"a message has a part of type {kind!r}, and only text can be used. Remove that part.")
    raise BadRow('a message\'s "content" must be a string, or a list of {"type": "text", "text": ...}.')
