"""The `model.publish` lane."""
