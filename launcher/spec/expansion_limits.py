"""Refuses a spec whose interpolations would never finish or would fill the memory, before any is resolved."""

import os
import re

from ..base.errors import BadValue, Key
from ..base.typed import Plain
from ..base.yaml_text import MAX_DEPTH, MAX_EXPANDED_BYTES
from .tree import RawSpec

MAX_CHAIN_LENGTH = 64
MAX_EXPANDED = f"{MAX_EXPANDED_BYTES // 2**20} MiB"

# A reference to another key or to a variable, direct or through an OmegaConf resolver.
_REFERENCE = re.compile(
    r"(?<!\\)(?:\\\\)*\$\{\s*(?:oc\.(?P<resolver>env|select|deprecated|dict\.\w+)\s*:\s*['\"]?)?"
    r"(?P<dots>\.*)(?P<name>[\w.\[\]-]+)"
)
_BRACKET = re.compile(r"\$\{|[\[\]{}]")


def text_size(value: Plain) -> int:
    """The number of characters in the keys and values of nested data."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(len, value)) + sum(map(text_size, value.values()))
    return len(value) + sum(map(text_size, value)) if isinstance(value, list) else len(str(value))


def check_nesting(value: Plain, key: Key = ()) -> None:
    """Raises `BadValue` for values, or for `${...}` inside one value, that are nested too deep to be parsed."""
    if len(key) > MAX_DEPTH:
        raise BadValue(key[:2], f"values may be nested {MAX_DEPTH} deep. Use a shorter key.")
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            check_nesting(item, (*key, str(name)))
    elif isinstance(value, str) and "${" in value:
        depth = 0
        for bracket in _BRACKET.findall(value):
            if depth or bracket == "${":
                depth += -1 if bracket in "]}" else 1
            if depth > MAX_CHAIN_LENGTH:
                raise BadValue(key, f"${{...}} may be nested {MAX_CHAIN_LENGTH} deep. Use fewer.")


def check_expansion(spec: RawSpec) -> None:
    """Raises `BadValue` for a circle of references, for a very long chain, and for a value that grows too large.

    A few lines that each refer twice to the line before are enough to grow exponentially. A reference whose key is
    itself computed cannot be followed here, and is left to the budget in `omegaconf_adapter`.
    """
    measured: dict[Key, tuple[int, int]] = {}
    too_long = f"${{...}} may lead through {MAX_CHAIN_LENGTH} other values. Use fewer."

    def measure(value: Plain, key: Key, chain: tuple[Key, ...]) -> tuple[int, int]:
        """Roughly the length of `value` once resolved, and its longest chain. `chain` has the keys that led to it."""
        if key in measured:
            return measured[key]
        if key in chain:
            raise BadValue(key, "this value's ${...} lead back to itself. Break the circle.")
        if len(chain) > 2 * MAX_CHAIN_LENGTH:
            raise BadValue(next(filter(None, chain)), too_long)
        total = longest = 0
        if isinstance(value, dict | list):
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                size, length = measure(item, (*key, str(name)), (*chain, key))
                total, longest = total + 1 + size, max(longest, length)
        else:
            total = len(text := str(value))
            for resolver, dots, name in _REFERENCE.findall(text) if "${" in text else ():
                target = (*(key[: -len(dots)] if dots else ()), *re.findall(r"[^.\[\]]+", name))
                if resolver == "env":
                    total += len(os.environ.get(name, ""))
                # A name that ends in a dot or a bracket goes on with an interpolation.
                elif target and not name.endswith((".", "[")):
                    size, length = measure(_referenced_value(spec, target), target, (*chain, key))
                    total, longest = total + size, max(longest, length + 1)
        if longest > MAX_CHAIN_LENGTH:
            raise BadValue(key, too_long)
        if total > MAX_EXPANDED_BYTES:
            raise BadValue(key, f"its ${{...}} expand to more than {MAX_EXPANDED}. Use fewer.")
        measured[key] = total, longest
        return total, longest

    measure(spec, (), ())


def _referenced_value(tree: Plain, key: Key) -> Plain:
    """The value at `key`, through dicts and lists. A missing one counts as empty, and is reported when resolved."""
    for part in key:
        if isinstance(tree, list) and re.fullmatch(r"-?\d{1,9}", part) and -len(tree) <= int(part) < len(tree):
            tree = tree[int(part)]
        else:
            tree = tree.get(part, "") if isinstance(tree, dict) else ""
    return tree
