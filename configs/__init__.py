"""The starter specs, which `launch init` writes out."""
