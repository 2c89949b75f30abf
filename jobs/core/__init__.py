"""The model, data, sketch, rounding and loss code that the lanes share."""

# lalamo sets JAX's environment as it is imported, so it has to come before any import of jax.
import lalamo  # noqa: F401

# isort: split
import jax

# lalamo asks for strict promotion, under which optax fails and attention has no bfloat16 gradient. That one fails as
# the step is lowered, so a context around the traced code is not enough.
jax.config.update("jax_numpy_dtype_promotion", "standard")
