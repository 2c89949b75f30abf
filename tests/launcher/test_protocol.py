"""Records that the release stored are still read."""

from launcher.base.typed import structure
from launcher.protocol import Outcome, Usage


def test_usage_with_its_former_field_name():
    stored = {"rung": {"batch_size": 4}, "can_lower": True, "device_mib": 100}
    assert structure(Usage, stored) == Usage(memory_settings={"batch_size": 4}, can_lower=True, device_mib=100)


def test_a_check_outcome_with_its_former_field_name():
    assert structure(Outcome, {"peak_bytes": 8, "peak_step": "update"}) == Outcome(peak_bytes=8, peak_function="update")
