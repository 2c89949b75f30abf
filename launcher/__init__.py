"""One job spec for any GPU. `launcher.api` and `launcher.lane` are the public Python API, and the rest is internal."""
