"""The KL divergence from a teacher of which only the top k tokens were stored."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..model.forward import gather_tokens
from ..model.generation import Targets

# The tail mass is one minus a float32 sum, so anything below this is rounding noise.
_SMALLEST_TAIL = 1e-6


def top_k_kl(log_probs: Float[Array, "batch tokens vocabulary"], teacher: Targets) -> Float[Array, "batch tokens"]:
    """KL(teacher || student) over k + 1 outcomes: the teacher's top tokens, and all the rest as one.

    It is a lower bound on the full KL, and equal to it when k is the vocabulary. Renormalising over the top k instead
    would leave the student free to put mass on the other tokens.
    """
    top = gather_tokens(log_probs, jnp.asarray(teacher.top_ids))
    head = (jnp.exp(teacher.top_log_probs) * (teacher.top_log_probs - top)).sum(-1)
    student_tail = jnp.maximum(1 - jnp.exp(top).sum(-1), 0)
    tail_ratio = (teacher.tail_mass + _SMALLEST_TAIL) / (student_tail + _SMALLEST_TAIL)
    return head + (teacher.tail_mass + _SMALLEST_TAIL) * jnp.log(tail_ratio)
