"""Runs or rehearses a lane, inside the process of the job. No other part of the launcher loads JAX."""
