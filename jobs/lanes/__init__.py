"""One package for each lane.

`settings.py` holds its settings, and `lane.py` the `Lane` that its entry point names. The `launch` process imports
those two, so they import no JAX, lalamo or numpy. `run.py` does the work, and only the job's process imports it.
"""
