"""A layer as two blocks, its mixer and its MLP, so that one can be run without the other."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .forward import Block, LayerPath

_LAST_PROJECTIONS = (".out_projection", ".out_proj", ".down_projection")


class _NoMixer(eqx.Module):
    def __call__(self, inputs: Array, *_: Any, **__: Any) -> tuple[Array, None]:
        return jnp.zeros_like(inputs), None


class _NoMLP(eqx.Module):
    def __call__(self, inputs: Array, **_: Any) -> Array:
        return jnp.zeros_like(inputs)


def halves(block: Block) -> tuple[Block, Block]:
    layer: Any = block.module
    mixer = replace(layer, mlp=_NoMLP(), mlp_conv=None, post_mlp_norm=None, ple=None, post_layer_scalar=None)
    mlp = replace(layer, mixer=_NoMixer(), pre_mixer_norm=None, mixer_conv=None, post_mixer_norm=None)
    return replace(block, module=mixer), Block(mlp)


def adds_to_hidden(half: Block, path: LayerPath) -> bool:
    """Whether a matrix's outputs are added, as they are, to make the half's result."""
    layer: Any = half.module
    between = layer.mixer_conv, layer.post_mixer_norm, layer.mlp_conv, layer.post_mlp_norm, layer.ple
    is_plain = all(each is None for each in (*between, layer.post_layer_scalar))
    return is_plain and len(path) == 3 and path[1] in _LAST_PROJECTIONS
