"""The Python API: submitting runs and reading their results, and what a card needs. docs/api.md describes it.

Every function raises `LaunchError` for bad input, and its subclass `Refusal` if the cards cannot be probed or cannot
run the job.
"""

from ..base.errors import LaunchError, Refusal
from ..control.documents import RunDocument, TaskDocument
from ..hardware.device import Device, Family, Vendor
from ..hardware.target import Target
from ..rules.plan import Plan, Reason
from .experiments import Run, open, runs, submit
from .machine import TargetFacts, devices, environment, facts, plan

__all__ = [
    "Device",
    "Family",
    "LaunchError",
    "Plan",
    "Reason",
    "Refusal",
    "Run",
    "RunDocument",
    "Target",
    "TargetFacts",
    "TaskDocument",
    "Vendor",
    "devices",
    "environment",
    "facts",
    "open",
    "plan",
    "runs",
    "submit",
]
