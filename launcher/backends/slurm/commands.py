"""Slurm's programs, each with a deadline and in a clean environment."""

import os
import shutil

from ...base.errors import Refusal
from ...base.programs import ProbeError, ask
from ...hardware.probes.masks import HIP_MASKS, MASKS
from .variables import OPTION_OF

TIMEOUT_SECONDS = 60

# What an allocation leaves in the environment, and would pass on to a job that is submitted from inside it.
_OF_AN_ALLOCATION = ("SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_", "SUBMITIT_", "GPU_DEVICE_ORDINAL")
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
# These would filter or reshape what Slurm's programs print.
_OUTPUT_OPTIONS = ("SQUEUE_", "SINFO_", "SCANCEL_")


class SlurmError(Refusal):
    pass


def submit_environment() -> dict[str, str]:
    """Without the variables that sbatch reads as options. Those that count are in the script."""
    dropped = (*MASKS.values(), *HIP_MASKS, *OPTION_OF)
    return {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT or not (name in dropped or name.startswith(_OF_AN_ALLOCATION))
    }


def slurm(*command: str, name: str | None = None) -> str:
    if not shutil.which(command[0]):
        raise SlurmError(
            f"{command[0]} is not on PATH. Run launch on the cluster's login node, or name that as the site's `host`."
        )
    environment = {key: value for key, value in submit_environment().items() if not key.startswith(_OUTPUT_OPTIONS)}
    try:
        return ask(command, environment, TIMEOUT_SECONDS, name).checked()
    except ProbeError as error:
        raise SlurmError(str(error)) from None
