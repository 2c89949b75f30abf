"""The packages that every lane needs. Their versions can change a lane's numbers, so they are recorded."""

PACKAGES = ("lalamo", "jax", "tokenizers", "transformers", "safetensors")
