"""Applies the rewrites in LAUNCH_REWRITES, each just after the program itself imports the module that it changes."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from typing import Any


class _Replacing:
    """Stands in for a dataclass field, and reads one value of it as another.

    lalamo builds default configs as it is imported, and keeps them in function signatures. A data descriptor is
    consulted before an instance's own attributes, so it reaches those too.
    """

    def __init__(self, name: str, old: Any, new: Any) -> None:
        self._name, self._old, self._new = name, old, new

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        value = self._old if instance is None else vars(instance)[self._name]
        return self._new if value == self._old else value

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self._name] = value


def _replace_field(config: Any, name: str, old: Any, new: Any) -> None:
    if name not in config.__dataclass_fields__:
        raise AttributeError(f"{config.__name__} has no field {name}")
    setattr(config, name, _Replacing(name, old, new))


def _activation_dtype(module: Any, value: str) -> None:
    _replace_field(
        module.EmbeddingForwardPassConfig, "activation_dtype", module.jnp.bfloat16, getattr(module.jnp, value)
    )


def _attention(module: Any, value: str) -> None:
    # Only the default moves. A config that asks for XLA does so because the Pallas kernel has no gradient.
    choices = module.AttentionImplementation
    _replace_field(module.MixerForwardPassConfig, "attention_implementation", choices.PALLAS, choices(value))


def _mesh(module: Any, value: str) -> None:
    """The mesh is known only once the job builds it, so building one over several devices enters it."""
    jax, config = module.jax, module.ShardingConfig
    check, make_mesh = config.__post_init__, config._mesh

    def check_and_enter(self: Any) -> None:
        check(self)
        if self.mesh.size > 1 and jax.sharding.get_abstract_mesh().empty:
            jax.set_mesh(self.mesh)

    def over_all_devices(axis_name: str, devices: Any = None) -> Any:
        # On CPU lalamo would take the first device alone.
        return make_mesh(axis_name, jax.devices() if devices is None else devices)

    config.__post_init__, config._mesh = check_and_enter, staticmethod(over_all_devices)


_PATCHES: dict[str, tuple[str, Callable[[Any, str], None]]] = {
    "lalamo.modules.embedding": ("lalamo.activation_dtype", _activation_dtype),
    "lalamo.modules.token_mixer": ("lalamo.attention", _attention),
    "lalamo.utils.sharding": ("jax.mesh", _mesh),
}


class _Finder:
    def __init__(self, rewrites: dict[str, str]) -> None:
        self._rewrites = rewrites

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _PATCHES or _PATCHES[name][0] not in self._rewrites:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if not isinstance(finder, _Finder))
        spec: Any = next(filter(None, others), None)
        if spec is None:
            return None
        (rewrite, patch), execute = _PATCHES[name], spec.loader.exec_module

        def execute_and_patch(module: Any) -> None:
            execute(module)
            try:
                patch(module, self._rewrites[rewrite])
            except AttributeError as error:
                raise RuntimeError(
                    f"launch cannot apply the rewrite {rewrite} to this lalamo ({error}). "
                    "Install lalamo 0.17.0, or turn the rule off with rules.disable."
                ) from None

        spec.loader.exec_module = execute_and_patch
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder(json.loads(os.environ.get("LAUNCH_REWRITES", "{}"))))
