"""`launch doctor`: what this machine has, and what would stop a job on it."""
