"""The `yaqa.quantize` lane."""
