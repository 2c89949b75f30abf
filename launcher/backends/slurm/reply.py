"""Reads the job id from what sbatch printed. Many sites wrap sbatch in a script that prints more, or less."""

import re

from .commands import SlurmError

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_ID = r"([1-9][0-9]*)"
# From the surest form to the least sure.
_FORMS = (
    # sbatch's own sentence, which may go on with "on cluster NAME".
    re.compile(rf"Submitted batch job {_ID}\b"),
    # What --parsable prints: a line with the id, and perhaps the cluster's name.
    re.compile(rf"^[ \t]*{_ID}(?:;\S+)?[ \t]*$", re.MULTILINE),
    # A wrapper's own sentence, as in "Submitted job 12" or "Job <12> was submitted".
    re.compile(rf"^\W*submitted (?:batch |as )?job(?: ?id)?[ :=<#]+{_ID}>?\.?[ \t]*$", re.MULTILINE | re.IGNORECASE),
    re.compile(rf"\bjob(?: ?id)?[ :=<#]+{_ID}>? (?:is |was |has been )?submitted\b", re.IGNORECASE),
)


def read_job_id(output: str) -> str:
    """The id of the job that sbatch queued.

    Raises `SlurmError` if the output names none, or several. A guess could make us wait for, or cancel, another job.
    """
    text = "\n".join(_COLOUR.sub("", output).splitlines())
    ids: set[str] = next(filter(None, (set(form.findall(text)) for form in _FORMS)), set())
    if len(ids) != 1:
        raise SlurmError(
            f"sbatch printed {text.strip()[-300:]!r}, which names {'several job ids' if ids else 'no job id'}. "
            "If sbatch is a wrapper here, put the folder of the real one first on PATH."
        )
    return ids.pop()
