"""Rewriting a chat template so that Jinja's default environment, which lalamo uses, renders it as transformers does.

transformers trims the whitespace around tags, adds `break`, `continue` and `generation`, and has its own `tojson`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from jinja2 import Environment

_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")
_KEYWORDS = ("and", "or", "not", "in", "is", "if", "elif", "else", "set", "for")

# json.dumps, with the arguments of transformers' filter. Jinja's own filter sorts keys and escapes for HTML.
_TO_JSON = """
{% macro launch_json(value, ensure_ascii=false, indent=none, separators=none, sort_keys=false, depth=0) %}
  {% if value is string %}
    "{% for letter in value %}
      {{ letter if letter in "<>&'" or (letter > '~' and not ensure_ascii) else (letter | tojson)[1:-1] }}
    {% endfor %}"
  {% elif value is iterable and value %}
    {% set comma, colon = separators or (', ' if indent is none else ',', ': ') %}
    {% set step = ' ' * indent if indent is number else indent %}
    {{ '{' if value is mapping else '[' }}
    {% for item in (value | sort(case_sensitive=true) if sort_keys and value is mapping else value) %}
      {{ '' if loop.first else comma }}{{ '' if step is none else '\\n' ~ step * (depth + 1) }}
      {{ launch_json(item | string, ensure_ascii) ~ colon if value is mapping else '' }}
      {{ launch_json(value[item] if value is mapping else item, ensure_ascii, indent, separators, sort_keys, depth+1) }}
    {% endfor %}
    {{ '' if step is none else '\\n' ~ step * depth }}{{ '}' if value is mapping else ']' }}
  {% else %}
    {{ value | tojson }}
  {% endif %}
{% endmacro %}
"""


def to_plain_jinja(source: str) -> str:
    """The source itself, if both environments read it alike. Raises TemplateSyntaxError if it is not Jinja."""
    pieces = list(_pieces(source, Environment(trim_blocks=True, lstrip_blocks=True)))
    words = {word for piece in pieces if not isinstance(piece, str) for word in piece.words}
    is_plain = words.isdisjoint(("break", "continue", "generation", "tojson"))
    if is_plain and pieces == list(_pieces(source, Environment())):
        return source
    writer = _Writer()
    for piece in pieces:
        writer.add(piece)
    return re.sub(r"\n *", "", _TO_JSON) * ("tojson" in words) + "".join(writer.output)


@dataclass(frozen=True)
class _Tag:
    # Either {% a statement %} or {{ an expression }}.
    is_statement: bool
    words: list[str]


def _pieces(source: str, environment: Environment) -> Iterator[str | _Tag]:
    """The template's text and tags, without comments and the whitespace that the environment trims."""
    words: list[str] = []
    for _, kind, text in environment.lex(source):
        if kind == "data":
            yield text
        elif kind in ("block_end", "variable_end"):
            yield _Tag(kind == "block_end", words)
            words = []
        elif kind in ("name", "operator", "string", "integer", "float"):
            words.append(text)


@dataclass
class _Block:
    """An open `for`, `if` or `with`."""

    keyword: str
    # The index of its opening tag in the output.
    position: int
    # Whether a `break` or `continue` may have cut it short.
    jumps: bool = False
    # How many `if` tags were opened in it to pass over what follows a jump.
    guards: int = 0

    @property
    def flags(self) -> str:
        return f"launch_loop{self.position}"


class _Writer:
    """Writes the pieces again. A jump sets a flag of its loop, and the rest of the loop's body tests that flag."""

    def __init__(self) -> None:
        self.output: list[str] = []
        self._blocks: list[_Block] = []

    def add(self, piece: str | _Tag) -> None:
        if isinstance(piece, str):
            self.output.append("{{ " + repr(piece) + " }}")
        elif piece.is_statement:
            self._statement(_with_json_macro(piece.words))
        else:
            self.output.append("{{ " + " ".join(_with_json_macro(piece.words)) + " }}")

    def _statement(self, words: list[str]) -> None:
        # `generation` only marks the answer, and like `with` it has a scope of its own.
        keyword = {"generation": "with", "endgeneration": "endwith"}.get(words[0], words[0])
        tag = "{% " + " ".join([keyword, *words[1:]]) + " %}"
        if keyword in ("break", "continue"):
            self._jump(ends_loop=keyword == "break")
            return
        if keyword in ("for", "if", "with"):
            self._blocks.append(_Block(keyword, len(self.output)))
        elif keyword in ("elif", "else", "endif", "endfor", "endwith"):
            block = self._blocks[-1]
            if block.keyword == "for" and block.jumps:
                self._add_flags(block)
            self.output.append("{% endif %}" * block.guards)
            block.guards = 0
        self.output.append(tag)
        if keyword in ("endif", "endfor", "endwith") and self._blocks.pop().jumps:
            self._guard()

    def _loop(self) -> _Block:
        return next(block for block in reversed(self._blocks) if block.keyword == "for")

    def _jump(self, *, ends_loop: bool) -> None:
        loop = self._loop()
        for flag in ("skip", "ended") if ends_loop else ("skip",):
            self.output.append(f"{{% set {loop.flags}.{flag} = true %}}")
        for block in self._blocks[self._blocks.index(loop) :]:
            block.jumps = True
        self._guard()

    def _guard(self) -> None:
        self.output.append(f"{{% if not {self._loop().flags}.skip %}}")
        self._blocks[-1].guards += 1

    def _add_flags(self, loop: _Block) -> None:
        self.output[loop.position] = (
            f"{{% set {loop.flags} = namespace(ended=false) %}}{self.output[loop.position]}"
            f"{{% set {loop.flags}.skip = false %}}{{% if not {loop.flags}.ended %}}"
        )
        loop.guards += 1
        # The jump ends here, and does not reach the blocks around the loop.
        loop.jumps = False


def _with_json_macro(words: list[str]) -> list[str]:
    """Turns each `value | tojson(arguments)` into `launch_json(value, arguments)`."""
    for at in range(1, len(words) - 1):
        if words[at : at + 2] == ["|", "tojson"]:
            start, rest = _operand_start(words, at), words[at + 2 :]
            rest = [",", *rest[1:]] if rest[:1] == ["("] else [")", *rest]
            return _with_json_macro([*words[:start], "launch_json", "(", *words[start:at], *rest])
    return words


def _operand_start(words: list[str], end: int) -> int:
    """Where the value that ends before `end` begins. It is an atom with any attributes, items, calls and filters."""
    at, depth = end, 0
    while at > 0:
        at -= 1
        depth += (words[at] in _CLOSING) - (words[at] in _OPENING)
        if depth or at == 0 or words[at] in (".", "|"):
            continue
        before = words[at - 1]
        is_value = before in _CLOSING or before[-1] in "'\"" or (before.isidentifier() and before not in _KEYWORDS)
        if before not in (".", "|") and not (words[at] in _OPENING and is_value):
            break
    return at
