"""From a task and its target to the environment, XLA flags and rewrites that its child needs."""
