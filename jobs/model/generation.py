"""Generating answers to prompts. Each prompt takes a slot in the caches, and gives it up when its answer ends."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from lalamo.utils.sharding import LogicalAxis

from ..runtime.compiled import bytes_per_device
from ..runtime.mesh import axis_size, batch_rows, is_on_cpu
from .decoding import LAST_SAMPLED, STEPS, Decoded, Slots, slot_bytes
from .forward import Network
from .targets import Targets, teacher_targets, top_k_targets

__all__ = ["GREEDY", "Answer", "Prompt", "Rollouts", "Sampling", "Targets", "teacher_targets", "top_k_targets"]

# One pass over prompts fills up to one slot in this many.
_SLOTS_PER_PREFILL_ROW = 8
# With more slots than this on a card, a step's time grows in proportion to them.
_CARD_SLOTS = 256
# A CPU gains nothing from more, and no rehearsal keeps them within its memory.
_CPU_SLOTS = 32
# Answers are given in order, so later ones wait on the host for a long one: at most this many for each slot.
MOST_WAITING = 4


class Sampling(NamedTuple):
    top_k: int
    temperature: float
    seed: int


GREEDY = Sampling(top_k=1, temperature=0.0, seed=0)


class Prompt(NamedTuple):
    # The row's number in the whole data set, which chooses its random numbers.
    sample: int
    tokens: np.ndarray


@dataclass
class Answer:
    """A prompt with as much of its answer as has been generated."""

    sample: int
    tokens: list[int]
    key: np.ndarray
    # The length that it will have after the rounds that have been started, unless it stops.
    planned: int
    # Runs of consecutive positions, without a batch axis. Together they cover every token but the last.
    targets: list[Targets] = field(default_factory=list)
    is_finished: bool = False


class _Round(NamedTuple):
    """A round of decoding that has been started."""

    by_slot: dict[int, Answer]
    wait: Callable[[], Decoded]


def useful_slots(network: Network, memory_bytes: int | None) -> int:
    """The most answers that are worth generating at once, over all devices."""
    is_plain_cpu = memory_bytes is None and is_on_cpu(network.sharding)
    return (_CPU_SLOTS if is_plain_cpu else _CARD_SLOTS) * axis_size(network.sharding, LogicalAxis.BATCH)


def fitting_slots(network: Network, tokens: int, memory_bytes: int | None) -> int:
    """How many answers to generate at once in a lane that has no setting for it.

    The caches get a quarter of the memory that the model leaves, since the lane may hold a second model. The number
    depends on no measurement, so that a rehearsal and every node arrive at the same one.
    """
    devices = axis_size(network.sharding, LogicalAxis.BATCH)
    if memory_bytes is None:
        return _CPU_SLOTS * devices
    # A streamed model takes half of the memory at most.
    taken = bytes_per_device(network) if network.is_resident else memory_bytes // 2
    return max(1, min(_CARD_SLOTS, (memory_bytes - taken) // 4 // slot_bytes(network, tokens))) * devices


@dataclass(frozen=True)
class Rollouts:
    """Generates up to `batch_size` answers at once, each until a stop token or until its row has `tokens` tokens.

    An answer's random numbers depend only on the seed, its sample and the position, and so not on its slot, the batch
    size, the shard or the devices.
    """

    network: Network
    batch_size: int
    tokens: int
    sampling: Sampling
    stop_ids: tuple[int, ...]
    with_targets: bool = True

    def answers(
        self, prompts: Iterable[Prompt], on_progress: Callable[[int], None] = lambda _: None
    ) -> Iterator[Answer]:
        """The answers, in the order of `prompts`. `on_progress` is told the length so far of the one that is next."""
        count = batch_rows(self.network.sharding, self.batch_size)
        slots = Slots(self.network, count, self.tokens, self.sampling.top_k)
        devices = axis_size(self.network.sharding, LogicalAxis.BATCH)
        # By device and then by slot, the answer that is being generated there.
        running: list[list[Answer | None]] = [[None] * (count // devices) for _ in range(devices)]
        unstarted, started = map(self._begin, prompts), deque[Answer]()
        current: _Round | None = None
        while True:
            while admitted := self._admit(slots, running, islice(unstarted, MOST_WAITING * count - len(started))):
                started += admitted
            if not started:
                return
            previous, current = current, self._start_round(slots, running)
            if previous:
                self._finish_round(previous)
            for device in running:
                device[:] = [answer if answer and self._needs_slot(answer) else None for answer in device]
            on_progress(len(started[0].tokens))
            while started and started[0].is_finished:
                yield started.popleft()

    def rehearse(self) -> object:
        """Answers one prompt in a rehearsal. The caches count for as long as the result is kept."""
        # In a rehearsal every token that is sampled is 1.
        answers = replace(self, stop_ids=(1,)).answers([Prompt(0, np.ones(1, np.int32))])
        next(answers)
        return answers

    def _begin(self, prompt: Prompt) -> Answer:
        key = np.random.SeedSequence([self.sampling.seed, prompt.sample]).generate_state(2)
        return Answer(prompt.sample, prompt.tokens.tolist(), key, len(prompt.tokens))

    def _admit(self, slots: Slots, running: list[list[Answer | None]], unstarted: Iterator[Answer]) -> list[Answer]:
        """Reads the next prompts into free slots, in one pass, once there are enough free slots to be worth a pass."""
        devices, per_device = len(running), len(running[0])
        rows = -(-per_device // _SLOTS_PER_PREFILL_ROW)
        free = [[slot for slot, answer in enumerate(device) if answer is None] for device in running]
        if sum(map(len, free)) < devices * rows:
            return []
        places = [(device, row) for row in range(rows) for device in range(devices) if row < len(free[device])]
        admitted = list(islice(unstarted, len(places)))
        if not admitted:
            return []
        prompts, chosen = [np.zeros(0, np.int32)] * (devices * rows), np.full(devices * rows, per_device, np.int32)
        for (device, row), answer in zip(places, admitted, strict=False):
            running[device][free[device][row]] = answer
            # The prompt's last token is left to the first decoding step, which samples the token after it.
            prompts[device * rows + row] = np.array(answer.tokens[:-1], np.int32)
            chosen[device * rows + row] = free[device][row]
        if targets := slots.prefill(prompts, chosen, self.with_targets):
            for (device, row), answer in zip(places, admitted, strict=False):
                answer.targets.append(_run_of(targets, device * rows + row, len(answer.tokens) - 1))
        return admitted

    def _needs_slot(self, answer: Answer) -> bool:
        return not answer.is_finished and answer.planned < self.tokens

    def _start_round(self, slots: Slots, running: list[list[Answer | None]]) -> _Round | None:
        """Starts decoding a few more tokens of each answer that has a slot, if there is one."""
        answers = [answer for device in running for answer in device]
        if not (by_slot := {slot: answer for slot, answer in enumerate(answers) if answer is not None}):
            return None
        latest, positions = np.zeros((2, len(answers)), np.int32)
        keys = np.zeros((len(answers), 2), np.uint32)
        for slot, answer in by_slot.items():
            latest[slot] = answer.tokens[-1] if answer.planned == len(answer.tokens) else LAST_SAMPLED
            positions[slot], keys[slot] = answer.planned - 1, answer.key
            answer.planned += STEPS
        return _Round(by_slot, slots.decode(latest, positions, keys, self.sampling.temperature))

    def _finish_round(self, started: _Round) -> None:
        """Waits for a round, and adds its tokens to the answers that did not end in an earlier one."""
        decoded = started.wait()
        stops, sampled = np.isin(decoded.tokens, self.stop_ids).tolist(), decoded.tokens.tolist()
        for slot, answer in started.by_slot.items():
            if answer.is_finished:
                continue
            until_stop = stops[slot].index(True) + 1 if any(stops[slot]) else len(sampled[slot])
            kept = min(until_stop, self.tokens - len(answer.tokens))
            answer.tokens += sampled[slot][:kept]
            if self.with_targets:
                answer.targets.append(_run_of(decoded.targets, slot, kept))
            answer.is_finished = any(stops[slot]) or len(answer.tokens) == self.tokens


def _run_of(targets: Targets, row: int, positions: int) -> Targets:
    return Targets(*(array[row, :positions] for array in targets))
