"""Timing functions side by side, and printing the results as Markdown."""

import ctypes
import os
import platform
import time
from importlib.metadata import version

import numpy as np


def keep_freed_memory():
    """Stop glibc from returning memory to the system, as jemalloc and tcmalloc also do not.

    Otherwise page faults make the same call of a peer up to twenty times slower, by chance.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)


def side_by_side(functions, rounds=9, seconds=0.04, pause=0.0):
    """Return each function's seconds per call in each round.

    The functions take turns, so that a slow spell of the machine hits them alike. A turn starts
    with an untimed call, which warms the caches and the threads. Before it comes a `pause`, in
    which the last function's idle threads stop spinning.
    """
    calls = {}
    for name, function in functions.items():
        function()
        calls[name] = max(1, round(seconds / _seconds(function, 1)))
    times = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            # After a sleep, the peer's threads can wake on one core and run ten times slower.
            end = time.perf_counter() + pause
            while time.perf_counter() < end:
                pass
            if calls[name] > 1:
                function()
            times[name].append(_seconds(function, calls[name]))
    return {name: np.array(samples) for name, samples in times.items()}


def _seconds(function, calls):
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def ratio(times, name, peer):
    """Return the median over rounds of one function's time divided by its peer's."""
    return float(np.median(times[name] / times[peer]))


def with_spread(times, name, peer):
    """Format `ratio` with its quartiles."""
    low, middle, high = np.quantile(times[name] / times[peer], [0.25, 0.5, 0.75])
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def milliseconds(times, name):
    return f"{float(f'{1e3 * np.median(times[name]):.3g}'):g} ms"


def print_header(*columns):
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_machine(*packages):
    versions = ", ".join(f"{name} {version(name)}" for name in ("numpy", "numba", *packages))
    machine = f"{os.cpu_count()} cores, {platform.machine()}"
    print(f"{machine}, Python {platform.python_version()}, {versions}")
