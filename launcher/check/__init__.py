"""`launch check`: whether a job's lanes compile for their cards and fit them, and what the job would cost.

It finds out by rehearsing each lane: going through its work with shapes in place of arrays. See `launcher.lane`.
"""
