"""Frozen dataclasses that are quick to define.

`dataclass` compiles each method of each class from source, which would be a quarter of the time that `launch run` takes
for one task. The classes made here share the code of their `__eq__`, `__hash__` and `__repr__`, which behave as usual.
"""

from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, cast, dataclass_transform


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen[T](kind: type[T]) -> type[T]:
    """In place of `@dataclass(frozen=True)`."""
    return _define(kind, kw_only=False)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
def frozen_kw_only[T](kind: type[T]) -> type[T]:
    """In place of `@dataclass(frozen=True, kw_only=True)`."""
    return _define(kind, kw_only=True)


def _define[T](kind: type[T], *, kw_only: bool) -> type[T]:
    # For a class with no docstring, `dataclass` would write one from its signature, which is slow too.
    kind.__doc__ = kind.__doc__ or kind.__name__
    declared = fields(cast(Any, dataclass(frozen=True, kw_only=kw_only, eq=False, repr=False)(kind)))
    compared = attrgetter("__class__", *(each.name for each in declared if each.compare))
    shown = [each.name for each in declared if each.repr]

    def equals(self: object, other: object) -> object:
        return compared(self) == compared(other) if type(other) is type(self) else NotImplemented

    def hashed(self: object) -> int:
        return hash(compared(self))

    def described(self: object) -> str:
        return f"{type(self).__qualname__}({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    for name, method in {"__eq__": equals, "__hash__": hashed, "__repr__": described}.items():
        if name not in vars(kind):
            setattr(kind, name, method)
    return kind
