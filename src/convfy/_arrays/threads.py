"""Running work on several cores.

Kernels release the GIL and run on a plain pool. Numba's `parallel=True` is not used, because it
does not promise to survive a fork or calls from several threads.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="convfy")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


class Threads:
    """The threads that work may use: the caller's, and helpers from convfy's own pool."""

    team = 0
    """The address of an OpenMP runtime's `GOMP_parallel`, if kernels should run on its threads."""

    def limit(self) -> int:
        """Return how many threads may run at once."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        # OpenMP allows a list, with one count for each level of nesting.
        limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        return int(limit) if limit.isdecimal() and int(limit) > 0 else cores or 1

    def share(self, job: Callable[[], object], count: int) -> None:
        """Run `job` on this thread and at most `count - 1` others.

        The job takes parts of the work until none is left, so a helper that wakes late is not
        waited for.
        """
        try:
            helpers = [_pool().submit(job) for _ in range(count - 1)]
        except RuntimeError:  # the pool takes no work once the main thread has ended
            helpers = []
        job()
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def run_interruptibly(job: Callable[[], object], stop: Callable[[], None]) -> None:
    """Run compiled code so that Ctrl-C, which only the main thread's Python sees, calls `stop`."""
    main = threading.main_thread()
    if threading.current_thread() is not main or not main.is_alive():
        job()
        return
    with ThreadPoolExecutor(1, thread_name_prefix="convfy") as runner:
        try:
            runner.submit(job).result()
        except BaseException:
            stop()
            raise
