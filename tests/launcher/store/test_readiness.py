from hypothesis import given
from hypothesis import strategies as st

from launcher.spec.schema import Task
from launcher.store.readiness import Readiness
from launcher.store.records import State, TaskStatus

DONE = {State.SUCCEEDED, State.CACHED}
ENDED_BADLY = {State.FAILED, State.CANCELLED, State.SKIPPED}


@given(st.lists(st.sampled_from(State), max_size=4), st.randoms())
def test_a_task_is_ready_once_all_its_needs_are_done_and_skipped_once_one_cannot_be(outcomes, random):
    states = {f"need{index}": State.PENDING for index in range(len(outcomes))}
    task, readiness = Task(id="task", step="task", needs=tuple(states)), Readiness(states.__getitem__)
    for need, outcome in random.sample(list(zip(states, outcomes, strict=True)), len(states)):
        states[need] = outcome
        assert readiness.is_ready(task) == (set(states.values()) <= DONE)
        skipped = readiness.skipped(task, TaskStatus())
        assert bool(skipped) == bool(set(states.values()) & ENDED_BADLY)
        assert not skipped or (skipped.state == State.SKIPPED and states[skipped.detail.split()[-1]] in ENDED_BADLY)
        assert bool(readiness.skipped(task, TaskStatus(), can_wait=False)) != readiness.is_ready(task)
