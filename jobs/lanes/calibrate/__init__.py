"""The `yaqa.calibrate` lane."""
