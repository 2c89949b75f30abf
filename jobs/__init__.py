"""The quantization lanes. Importing one reads its settings only; `core`, which needs JAX, is imported by `run`."""
