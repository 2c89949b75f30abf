"""Patches to lalamo's default configs, its KV cache and its mesh."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

from .patching import Patches

TESTED_WITH = "0.17.0 on jax 0.11 and 0.12"


class _ReplacedField:
    """A descriptor that takes the place of a dataclass field, and returns `new` wherever the field holds `old`.

    lalamo builds default configs as it is imported, and keeps them in function signatures. A data descriptor is
    consulted before an instance's own attributes, so it also changes the configs that already exist.
    """

    def __init__(self, name: str, old: object, new: object) -> None:
        self._name, self._old, self._new = name, old, new

    def __get__(self, instance: object, owner: object = None) -> object:
        value = self._old if instance is None else vars(instance)[self._name]
        return self._new if value == self._old else value

    def __set__(self, instance: object, value: object) -> None:
        vars(instance)[self._name] = value


def _replace_field(config: Any, name: str, old: object, new: object) -> None:
    if name not in config.__dataclass_fields__:
        raise AttributeError(f"{config.__name__} has no field {name}")
    setattr(config, name, _ReplacedField(name, old, new))


def _activation_dtype(value: str, module: ModuleType) -> None:
    jnp = module.jnp
    _replace_field(module.EmbeddingForwardPassConfig, "activation_dtype", jnp.bfloat16, getattr(jnp, value))


def _cache_dtype(value: str, module: ModuleType) -> None:
    """Builds the KV cache in the activations' dtype.

    The batch scheduler would build it in the weights' dtype, and then fail to merge it with a cache in the
    activations'.
    """
    jnp, init = sys.modules["jax.numpy"], module.Decoder.init_static_state

    @wraps(init)
    def init_static_state(self: object, batch_size: int, capacity: int, dtype: object) -> object:
        return init(self, batch_size, capacity, getattr(jnp, value) if dtype == jnp.bfloat16 else dtype)

    module.Decoder.init_static_state = init_static_state


def _attention(value: str, module: ModuleType) -> None:
    # Only the default changes. A config that asks for XLA does so because the Pallas kernel has no gradient.
    choices = module.AttentionImplementation
    _replace_field(module.MixerForwardPassConfig, "attention_implementation", choices.PALLAS, choices(value))


def _mesh(value: str, module: ModuleType) -> None:
    """Makes each mesh of several devices that the job builds the default mesh of every thread.

    `jax.set_mesh` affects only the calling thread, so this sets the global values behind it.
    """
    jax, config = module.jax, module.ShardingConfig
    # `device_context` moved to another module in jax 0.12.
    state = sys.modules["jax._src.mesh" if hasattr(jax._src.mesh, "device_context") else "jax._src.config"]
    check, make_mesh = config.__post_init__, config._mesh
    set_abstract, set_concrete = state.abstract_mesh_context_manager.set_global, state.device_context.set_global

    def check_and_enter(self: Any) -> None:
        check(self)
        if self.mesh.size > 1 and isinstance(self.mesh, jax.sharding.Mesh):
            set_abstract(self.mesh.abstract_mesh)
            set_concrete(self.mesh)

    def over_all_devices(axis_name: str, devices: object = None) -> object:
        # On CPU lalamo would take the first device alone.
        return make_mesh(axis_name, jax.devices() if devices is None else devices)

    config.__post_init__, config._mesh = check_and_enter, staticmethod(over_all_devices)


def _load_in_mesh(value: bool, module: ModuleType) -> None:
    """Loads a model with its own mesh as the current one."""
    load = module.BaseModel.load.__func__

    @wraps(load)
    def load_in_mesh(cls: type, directory: object, sharding_config: Any, *arguments: Any, **options: Any) -> object:
        with sys.modules["jax"].set_mesh(sharding_config.mesh):
            return load(cls, directory, sharding_config, *arguments, **options)

    module.BaseModel.load = classmethod(load_in_mesh)


_PATCH_BY_MODULE: dict[str, tuple[str, Callable[..., None]]] = {
    "lalamo.modules.embedding": ("lalamo.activation_dtype", _activation_dtype),
    "lalamo.modules.decoder": ("lalamo.activation_dtype", _cache_dtype),
    "lalamo.modules.token_mixer": ("lalamo.attention", _attention),
    "lalamo.utils.sharding": ("jax.mesh", _mesh),
    "lalamo.model": ("lalamo.load_in_mesh", _load_in_mesh),
}


def patches(rewrites: dict[str, object], checks: dict[str, object]) -> Patches:
    return {
        module: [(rewrite, partial(patch, rewrites[rewrite]))]
        for module, (rewrite, patch) in _PATCH_BY_MODULE.items()
        if rewrite in rewrites
    }
