"""Refuses a spec whose interpolations would never finish or would fill the memory, before any is resolved."""

import re

from ..base.errors import BadValue, Key
from ..base.typed import Plain
from .tree import RawSpec

MAX_EXPANDED_BYTES = 16 * 2**20
MAX_CHAIN_LENGTH = 64

# A reference to another key, direct or through an OmegaConf resolver. The groups are its leading dots and its name.
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|deprecated|dict\.\w+):\s*)?(\.*)([\w.\[\]-]+)")


def check_expansion(spec: RawSpec) -> None:
    """Raises `BadValue` for a circle of references, for a very long chain, and for a value that grows too large.

    A few lines that each refer twice to the line before are enough to grow exponentially.
    """
    sizes: dict[Key, int] = {}

    def size(value: Plain, key: Key, chain: tuple[Key, ...]) -> int:
        """Roughly the length of `value` once resolved. `chain` holds the keys that led to it."""
        if key in sizes:
            return sizes[key]
        if key in chain:
            raise BadValue(key, "this value's ${...} lead back to itself. Break the circle.")
        if len(chain) > 2 * MAX_CHAIN_LENGTH:
            raise BadValue(chain[0], f"${{...}} may lead through {MAX_CHAIN_LENGTH} other values. Use fewer.")
        if isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            total = sum(1 + size(item, (*key, str(name)), (*chain, key)) for name, item in items)
        else:
            total = len(text := str(value))
            for dots, name in _REFERENCE.findall(text) if "${" in text else ():
                target = (*(key[: -len(dots)] if dots else ()), *re.findall(r"[^.\[\]]+", name))
                if target and f"\\${{{dots}{name}" not in text:
                    total += size(_referenced_value(spec, target), target, (*chain, key))
        if total > MAX_EXPANDED_BYTES:
            raise BadValue(key, f"its ${{...}} expand to more than {MAX_EXPANDED_BYTES // 2**20} MiB. Use fewer.")
        sizes[key] = total
        return total

    for name, section in spec.items():
        size(section, (name,), ())


def _referenced_value(tree: Plain, key: Key) -> Plain:
    """The value at `key`, through dicts and lists. A missing one counts as empty, and is reported when resolved."""
    for part in key:
        if isinstance(tree, list) and part.isdecimal() and int(part) < len(tree):
            tree = tree[int(part)]
        else:
            tree = tree.get(part, "") if isinstance(tree, dict) else ""
    return tree
