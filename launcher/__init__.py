"""One job spec for any GPU. `launcher.lane` is the public Python API; the other modules are internal."""
