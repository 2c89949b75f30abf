"""Sets JAX up as the lanes need it. Every package that uses JAX imports this first, in its `__init__.py`."""

# lalamo sets JAX's environment as it is imported, so it has to come before any import of jax.
import lalamo  # noqa: F401

# isort: split
import jax

# lalamo turns on strict dtype promotion, under which optax fails and attention has no bfloat16 gradient. The gradient
# fails during lowering, after tracing, so a context manager around the traced code is not enough.
jax.config.update("jax_numpy_dtype_promotion", "standard")
