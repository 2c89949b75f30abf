"""The Python that a child will run, its packages, and the CUDA toolkits beside it."""
