"""Helpers for a spec that is still nested dicts and lists."""

from collections.abc import Mapping

from ..base.errors import Key
from ..base.typed import Plain

# A spec, or a part of one, before validation.
type RawSpec = dict[str, Plain]


def flatten[Value](mapping: Mapping[str, Value]) -> dict[str, Value]:
    """Turns `{"a": {"b": 1}}` into `{"a.b": 1}`."""
    flat: dict[str, Value] = {}
    for key, value in mapping.items():
        inner = flatten(value) if isinstance(value, dict) else None
        flat |= {key: value} if inner is None else {f"{key}.{name}": item for name, item in inner.items()}
    return flat


def value_at[Default](tree: Plain, key: Key, default: Default) -> Plain | Default:
    """The value that `key` leads to through nested dicts, or `default` if there is none."""
    for part in key:
        if not isinstance(tree, dict) or part not in tree:
            return default
        tree = tree[part]
    return tree


def with_value(tree: Plain, key: Key, value: Plain) -> Plain:
    """A copy of `tree` with `value` at `key`. Only the dicts and lists along the key are copied."""
    if not key:
        return value
    if isinstance(tree, list):
        return [with_value(item, key[1:], value) if str(index) == key[0] else item for index, item in enumerate(tree)]
    mapping = tree if isinstance(tree, dict) else {}
    return mapping | {key[0]: with_value(mapping.get(key[0]), key[1:], value)}


def names_in(spec: RawSpec, section: str) -> list[str]:
    """The keys of a top-level section. For `vars`, nested variables are listed too, by their dotted names."""
    if not isinstance(entries := spec.get(section), dict):
        return []
    return [*entries, *flatten(entries)] if section == "vars" else list(entries)


def merged(base: Plain, overriding: Plain) -> Plain:
    """Merges mappings deeply. A null inside a mapping is kept, so that it can unset a value of `base`."""
    if not isinstance(base, dict) or not isinstance(overriding, dict):
        return base if overriding is None else overriding
    return base | {
        name: merged(base.get(name), value) if isinstance(value, dict) else value for name, value in overriding.items()
    }
