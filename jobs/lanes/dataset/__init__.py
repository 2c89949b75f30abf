"""The `qad.dataset` lane."""
