"""Running row-wise work on several cores.

Kernels release the GIL and run on a plain pool. Numba's `parallel=True` is not used, because it
does not promise to survive a fork or calls from several threads.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

# Waking a thread takes about 50 microseconds; a part must last a few times as long to gain.
_NANOSECONDS_IN_PART = 150_000
_PARTS_PER_THREAD = 4
_ROWS_IN_BLOCK = 16


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="convfy")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def over_rows(
    work: Callable[[int, int], int], rows: int, nanoseconds_per_row: float, threads: int
) -> int:
    """Call `work(first, last)` on parts that cover all rows, and add up what it returns."""
    count = min(int(rows * nanoseconds_per_row / _NANOSECONDS_IN_PART), threads * _PARTS_PER_THREAD)
    if threads < 2 or count < 2:
        return work(0, rows)
    step = -(-rows // count)
    if step > _ROWS_IN_BLOCK:
        step += -step % _ROWS_IN_BLOCK
    # Threads take parts as they come free, so a helper that wakes late delays nobody.
    starts = iter(range(0, rows, step))

    def take_parts() -> int:
        return sum(work(first, min(first + step, rows)) for first in starts)

    try:
        helpers = [_pool().submit(take_parts) for _ in range(min(threads, count) - 1)]
    except RuntimeError:  # the pool takes no work once the main thread has ended
        helpers = []
    total = take_parts()
    return total + sum(helper.result() for helper in helpers if not helper.cancel())
