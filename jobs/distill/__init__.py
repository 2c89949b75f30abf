"""Quantization-aware distillation (QAD): refitting each matrix to the teacher, and then gradient training."""

from ..runtime import jax_setup as jax_setup
