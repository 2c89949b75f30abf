"""The model, data, sketch, rounding and loss code that the lanes share."""

# lalamo sets JAX's environment as it is imported, so it has to come before any import of jax.
import lalamo  # noqa: F401
