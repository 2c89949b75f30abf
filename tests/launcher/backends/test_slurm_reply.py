"""Reading the job id from sbatch, and from wrappers around it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.backends.slurm.commands import SlurmError
from launcher.backends.slurm.reply import read_job_id

ANSWERS = [
    "{}",
    " {} ",
    "{};cluster-2",
    "Submitted batch job {}",
    "Submitted batch job {} on cluster c3",
    "\x1b[32mSubmitted batch job {}\x1b[0m",
    "Submitted job {}.",
    "Job <{}> is submitted to queue <gpu2>",
]
NOTICES = [
    "",
    "This is job {} of the 50 allowed today",
    "sbatch: warning: job {} of yours ends in 10 minutes",
    "{} hours are left; see the portal",
    "You have submitted {} jobs",
    "Submitted job {} of 50",
    "---- {} ----",
]
numbers = st.integers(1, 2**32)
notices = st.lists(st.builds(str.format, st.sampled_from(NOTICES), numbers), max_size=3)


@given(notices, st.sampled_from(ANSWERS), numbers, notices, st.sampled_from(["\n", "\r\n"]))
def test_the_id_is_found_among_other_numbers(before, answer, number, after, newline):
    assert read_job_id(newline.join([*before, answer.format(number), *after])) == str(number)


@given(notices)
def test_notices_alone_name_no_job(lines):
    with pytest.raises(SlurmError, match="no job id"):
        read_job_id("\n".join(lines))


def test_sbatchs_own_sentence_beats_a_bare_number_and_two_bare_numbers_are_not_guessed_at():
    assert read_job_id("Hours left:\n500\nSubmitted batch job 7\n7\n") == "7"
    with pytest.raises(SlurmError, match="several job ids"):
        read_job_id("Hours left:\n500\n7\n")
