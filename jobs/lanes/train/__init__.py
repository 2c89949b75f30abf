"""The `qad.train` lane."""
