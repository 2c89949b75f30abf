"""Reading, copying and writing several arrays at once, within a limit on the host memory that they take."""

from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

# The arrays that are worked on at one time take at most this, unless a single one is larger.
IN_FLIGHT_BYTES = 2**29

_THREADS = 8


def in_threads[Result](jobs: Iterable[tuple[Callable[[], Result], int]]) -> list[Result]:
    """The result of each job. A job is a function, and the bytes of the array that it works on."""
    futures: list[Future[Result]] = []
    running: dict[Future[Result], int] = {}
    with ThreadPoolExecutor(_THREADS) as pool:
        for job, size in jobs:
            while running and (len(running) == _THREADS or sum(running.values()) + size > IN_FLIGHT_BYTES):
                for finished in wait(running, return_when=FIRST_COMPLETED).done:
                    finished.result()
                    del running[finished]
            futures.append(pool.submit(job))
            running[futures[-1]] = size
    return [future.result() for future in futures]
