"""Finding and checking what a lane reads. Nothing here imports JAX."""

# What every lane needs installed, and whose versions can change its numbers.
PACKAGES = ("lalamo", "jax", "tokenizers", "safetensors")

SKETCH_FOLDER = "sketch"
HUB_TIMEOUT_SECONDS = 20
