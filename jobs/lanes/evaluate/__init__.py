"""The `eval` lane."""
