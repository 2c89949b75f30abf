"""Language models: importing, loading and saving them, the forward pass, generation and scoring."""

from ..runtime import jax_setup as jax_setup
