"""Turning data sources into rows of tokens, and storing the data sets that distillation trains on."""

from ..runtime import jax_setup as jax_setup
