"""The `export` lane."""
