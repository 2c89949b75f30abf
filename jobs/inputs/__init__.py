"""Finding and checking the models and data that a lane reads. Nothing here imports JAX or numpy."""
