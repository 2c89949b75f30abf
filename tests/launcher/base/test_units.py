"""Durations and sizes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.base.units import Duration, Size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("1:30:00", 5400),
        ("30:00", 1800),
        ("90", 5400),
        ("2h", 7200),
        ("1h 30min", 5400),
        ("1.5 Hours", 5400),
        ("0.5s", 0.5),
        ("1-12", 129600),
        ("1-00:30", 88200),
        ("2-01:02:03", 176523),
    ],
)
def test_durations(text, seconds):
    assert Duration.parse(text) == Duration.parse(str(Duration.parse(text))) == Duration(seconds)


@pytest.mark.parametrize("text", ["", "0", "-5", "soon", "1:99", "2 weeks", "1h30", "1:2:3:4"])
def test_bad_durations(text):
    with pytest.raises(ValueError, match="not a duration"):
        Duration.parse(text)


@given(st.integers(0, 400), st.integers(0, 23), st.integers(0, 59), st.integers(1, 59))
def test_both_spellings_of_a_duration_agree(days, hours, minutes, seconds):
    slurm = Duration.parse(f"{days}-{hours}:{minutes:02}:{seconds:02}")
    assert slurm == Duration.parse(f"{days}d{hours}h{minutes}m{seconds}s") == Duration.parse(str(slurm))


@pytest.mark.parametrize(
    ("text", "mib"), [("32G", 32768), ("1.5 GiB", 1536), ("512mb", 512), ("100", 100), ("1T", 2**20)]
)
def test_sizes(text, mib):
    assert Size.parse(text) == Size.parse(str(Size(mib))) == Size(mib)
