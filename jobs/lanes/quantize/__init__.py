"""The `quantize` lane."""
