"""The `model.import` lane."""
