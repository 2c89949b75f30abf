"""Splitting a layer into two halves, its token mixer (such as attention) and its MLP, to run each by itself."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .forward import Block
from .layers import LayerPath

_LAST_PROJECTIONS = (".out_projection", ".out_proj", ".down_projection")


class _NoMixer(eqx.Module):
    def __call__(self, inputs: Array, *_: object, **__: object) -> tuple[Array, None]:
        return jnp.zeros_like(inputs), None


class _NoMLP(eqx.Module):
    def __call__(self, inputs: Array, **_: object) -> Array:
        return jnp.zeros_like(inputs)


def split_layer(block: Block) -> tuple[Block, Block]:
    """The mixer's block and the MLP's block. Running one after the other gives the layer's output."""
    layer: Any = block.module
    mixer = replace(layer, mlp=_NoMLP(), mlp_conv=None, post_mlp_norm=None, ple=None, post_layer_scalar=None)
    mlp = replace(layer, mixer=_NoMixer(), pre_mixer_norm=None, mixer_conv=None, post_mixer_norm=None)
    return replace(block, module=mixer), Block(mlp)


def adds_to_hidden(half: Block, path: LayerPath) -> bool:
    """Whether this matrix's outputs go straight into the residual stream, with no norm or other module between."""
    layer: Any = half.module
    later_modules = layer.mixer_conv, layer.post_mixer_norm, layer.mlp_conv, layer.post_mlp_norm, layer.ple
    is_plain = all(each is None for each in (*later_modules, layer.post_layer_scalar))
    return is_plain and len(path) == 3 and path[1] in _LAST_PROJECTIONS
