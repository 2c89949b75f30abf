"""Whether jobs could be sent to Slurm or Modal from here."""

import shutil
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from ..base.programs import ProbeError, ask
from .finding import Finding, Verdict

_TIMEOUT_SECONDS = 20


def check_slurm(environment: Mapping[str, str]) -> Finding:
    programs = ("sbatch", "squeue", "sinfo", "scancel", "scontrol")
    if missing := [name for name in programs if not shutil.which(name, path=environment.get("PATH"))]:
        return Finding("slurm", Verdict.NO, f"{missing[0]} is not on PATH")
    try:
        partitions = ask(["sinfo", "--noheader", "--format=%R"], environment, _TIMEOUT_SECONDS).checked().split()
    except ProbeError as error:
        return Finding("slurm", Verdict.WARNING, str(error))
    return Finding("slurm", Verdict.OK, f"the controller answers, with the partitions {', '.join(partitions)}")


def check_modal(environment: Mapping[str, str]) -> Finding:
    if find_spec("modal") is None:
        return Finding("modal", Verdict.NO, "the modal package is not installed")
    config = Path(environment.get("MODAL_CONFIG_PATH") or "~/.modal.toml").expanduser()
    if environment.get("MODAL_TOKEN_ID") and environment.get("MODAL_TOKEN_SECRET"):
        return Finding("modal", Verdict.OK, "there is a token in the environment, which was not tried")
    if config.is_file() and b"token_id" in config.read_bytes():
        return Finding("modal", Verdict.OK, f"there is a token in {config}, which was not tried")
    return Finding("modal", Verdict.NO, "there is no token. Run `modal setup`.")
