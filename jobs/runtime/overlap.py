"""Reading ahead and writing behind in a thread, so that the devices do not wait for the host.

The work given to these must not communicate between nodes, since each node's threads run in an order of their own. A
rehearsal does the work at once, and keeps its arrays alive for as long as the thread might.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from launcher.lane import phase

from .compiled import current_rehearsal


def _start[Key, Value](thread: ThreadPoolExecutor, function: Callable[[Key], Value], key: Key) -> Future[Value]:
    if not current_rehearsal():
        return thread.submit(function, key)
    finished: Future[Value] = Future()
    finished.set_result(function(key))
    return finished


@phase("disk")
def _result[Value](future: Future[Value]) -> Value:
    return future.result()


def read_ahead[Key, Value](read: Callable[[Key], Value], keys: Iterable[Key]) -> Iterator[Value]:
    """Like `map`, but reads the next value while the caller works on this one."""
    with ThreadPoolExecutor(1) as thread:
        started: deque[Future[Value]] = deque()
        for key in keys:
            started.append(_start(thread, read, key))
            if len(started) > 1:
                yield _result(started.popleft())
        if started:
            yield _result(started.popleft())


class WriteBehind:
    """Writes one value at a time in a thread. A write's error is raised by the next call of `start` or `wait`."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._unfinished: tuple[Future[None], object] | None = None

    def start[Value](self, write: Callable[[Value], None], value: Value) -> None:
        """Waits for the previous write, and starts this one."""
        self.wait()
        self._unfinished = _start(self._thread, write, value), value

    def wait(self) -> None:
        unfinished, self._unfinished = self._unfinished, None
        if unfinished:
            _result(unfinished[0])
