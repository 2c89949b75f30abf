"""The one template that a lalamo folder holds. lalamo renders it as transformers renders the model's own.

If it had to be rewritten, it begins with a Jinja comment that holds the model's own templates for later lanes.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from datetime import datetime
from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment

from launcher.lane import LaneError

from ..inputs.records import Message
from .plain_jinja import to_plain_jinja
from .template import ChatRefused, ChatTemplate

FORMAT = 1

_HEADER = re.compile(r"\{# launch chat templates (.*?) #\}")
# lalamo gives a template these two, and may give None or another token where transformers leaves one undefined.
_LALAMO_TOKENS = ("bos_token", "eos_token")
# transformers gives `reasoning_content` under this name too.
_WITH_THINKING = (
    "{% set launch_chat = namespace(messages=[]) %}{% for message in messages %}"
    "{% set more = {'thinking': message.reasoning_content} if 'reasoning_content' in message else {} %}"
    "{% set launch_chat.messages = launch_chat.messages + [dict(more, **message)] %}"
    "{% endfor %}{% set messages = launch_chat.messages %}"
)

_SYSTEM = {"role": "system", "content": "Be brief.\n"}
_QUESTION = {"role": "user", "content": ' Is "1 < 2" & isn\'t it so?\n\tCafé, 猫, \\ 🙂 '}
_ANSWER = {"role": "assistant", "content": "Yes.\n"}
_THANKS = {"role": "user", "content": "Thanks"}
_SAMPLE_CHATS = (
    [_QUESTION],
    [_SYSTEM, _QUESTION],
    [_QUESTION, _ANSWER, _THANKS],
    [_SYSTEM, _QUESTION, _ANSWER | {"reasoning_content": "One is less."}, _THANKS, _ANSWER, _QUESTION],
)


def save_template(template: ChatTemplate) -> str:
    """The template for lalamo. Raises ChatRefused if it does not give the same prompts."""
    if template.is_plain:
        return template.sources["default"]
    if not any(_sample_prompts(template)):
        template.render(_SAMPLE_CHATS[0], as_prompt=True)
    source = template.sources["default"]
    saved = _missing_variables(template) + to_plain_jinja(source)
    if saved != source or len(template.sources) > 1:
        # Without these two characters, nothing in the comment can end it or look like a tag.
        record = json.dumps({"format": FORMAT, **asdict(template)}).replace("#", r"\u0023").replace("%", r"\u0025")
        saved = f"{{# launch chat templates {record} #}}{saved}"
    if not gives_same_prompts(saved, template):
        raise ChatRefused("lalamo's Jinja would give other prompts than transformers does.")
    return saved


def load_template(saved: str, bos_token: str | None, eos_token: str | None) -> ChatTemplate:
    """The model's own templates, from the values in a lalamo folder's config."""
    if (header := _HEADER.match(saved)) is None:
        tokens = zip(_LALAMO_TOKENS, (bos_token, eos_token), strict=True)
        return ChatTemplate({"default": saved}, {name: token for name, token in tokens if token is not None})
    record = json.loads(header[1])
    if record["format"] > FORMAT:
        raise LaneError("the model's chat template was saved by a newer version of launch. Upgrade.", key="model")
    return ChatTemplate(record["sources"], record["special_tokens"])


def gives_same_prompts(
    saved: str,
    template: ChatTemplate,
    roles: Mapping[str, str] | None = None,
    options: Mapping[str, Any] | None = None,
) -> bool:
    """Whether lalamo, with these names for roles and these variables, renders sample chats as transformers does."""
    variables = {name: template.special_tokens.get(name) for name in _LALAMO_TOKENS} | dict(options or {})
    for chat, expected in _sample_prompts(template):
        messages = [message | {"role": (roles or {}).get(message["role"], message["role"])} for message in chat]
        try:
            # lalamo has Jinja's defaults too, but no sandbox, and a downloaded template must not run without one here.
            compiled = ImmutableSandboxedEnvironment().from_string(saved, {"strftime_now": datetime.now().strftime})
            text = compiled.render(variables, messages=messages, add_generation_prompt=True)
        except Exception:  # A template is a program, and can raise anything.
            return False
        # The clock moves on between the two renderings.
        clock = r"\d" if template.mentions("strftime_now") else "$^"
        if re.sub(clock, "", text) != re.sub(clock, "", expected):
            return False
    return True


def _sample_prompts(template: ChatTemplate) -> Iterator[tuple[list[Message], str]]:
    """The sample chats that the template accepts, each with its text. Some templates refuse a system message."""
    for chat in _SAMPLE_CHATS:
        try:
            yield chat, template.render(chat, as_prompt=True)
        except ChatRefused:
            continue


def _missing_variables(template: ChatTemplate) -> str:
    """Statements that set what the template reads, where transformers and lalamo give it different values."""
    source = template.sources["default"]
    values = {"tools": "none", "documents": "none"} | dict.fromkeys(_LALAMO_TOKENS, "launch_undefined")
    values |= {name: repr(token) for name, token in template.special_tokens.items()}
    statements = [
        f"{{% set {name} = {value} %}}"
        for name, value in values.items()
        if re.search(rf"\b{re.escape(name)}\b", source)
        and not (name in _LALAMO_TOKENS and name in template.special_tokens)
    ]
    return "".join(statements) + _WITH_THINKING * bool(re.search(r"""[.'"]thinking\b""", source))
