"""Runs or rehearses a lane, inside the job's own process. No other part of the launcher loads JAX."""
