"""The result of one of the doctor's checks."""

from enum import StrEnum

from ..base.frozen import frozen


class Verdict(StrEnum):
    OK = "ok"
    # Something is absent, which is a problem only for a job that needs it.
    NO = "no"
    WARNING = "warning"
    PROBLEM = "problem"


@frozen
class Finding:
    check: str
    verdict: Verdict
    detail: str
