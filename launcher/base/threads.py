"""Reading and hashing large files on several cores."""

import os
from collections.abc import Callable, Iterable

# With less than this, starting threads would cost more than it saves.
_LEAST_BYTES = 32 * 2**20
_MOST_THREADS = 16


def map_reading[Item, Result](read: Callable[[Item], Result], items: Iterable[Item], total_bytes: int) -> list[Result]:
    """`map`, in threads if the calls read many bytes in all. An interruption waits only for the calls under way."""
    if total_bytes < _LEAST_BYTES:
        return list(map(read, items))
    from concurrent.futures import ThreadPoolExecutor  # Most tasks never pay for this import.

    pool = ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0))))
    try:
        return list(pool.map(read, items))
    finally:
        pool.shutdown(cancel_futures=True)
