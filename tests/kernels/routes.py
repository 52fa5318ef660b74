"""Forcing rows down the CPU kernels' route for open rows, and counting those that take it."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import numpy as np

from convfy._kernels import table
from convfy._kernels.cpu import open_rows
from convfy._kernels.cpu.compiled_task import CompiledTask
from convfy._kernels.cpu.runtime.compiling import call, stage_address
from convfy._kernels.cpu.runtime.memory import advance
from convfy._kernels.cpu.runtime.simd import floor, full, lane_numbers, lanes, where
from convfy._kernels.cpu.tile import OUT_OF_SLOTS, SOLVED, TIED, UNSOLVED, UNWRITTEN, numba_types
from convfy.torch._ops import settings as torch_settings

STATUS_NAMES = {
    UNSOLVED: "unsolved",
    OUT_OF_SLOTS: "out of slots",
    TIED: "tied",
    UNWRITTEN: "unwritten",
}

# These lie in front of a program's own settings.
_SHARE, _FORCED, _ROWS_SEEN, _LAST_STAGE, _COUNT = range(5)


def _leave_rows_open(tile):
    """Run the program's last stage. Then spoil a share of the rows, and give them a status."""
    own, row = advance(tile.settings, -_COUNT), tile.row
    if own[_LAST_STAGE]:
        call(int(own[_LAST_STAGE]), (tile,))
    # Multiples of the golden ratio spread the chosen rows evenly, with no period.
    turns = ((full(row, 0.0) if tile.wide else lane_numbers(row)) + own[_ROWS_SEEN]) * 0.618034
    own[_ROWS_SEEN] += 1 if tile.wide else lanes(row)
    is_chosen = (
        (turns - floor(turns) < own[_SHARE]) & (row.status == SOLVED) & (row.nan_if_invalid == 0)
    )
    row.status = where(is_chosen, own[_FORCED], row.status)
    row.factor = where(is_chosen, row.factor * 0.5, row.factor)
    row.loss = where(is_chosen, row.loss + 1000.0, row.loss)


@contextmanager
def fresh_kernels():
    """Share no kernel, and so no program, with the code outside."""
    caches = table.kernel_for, torch_settings._cached_kernel
    for cache in caches:
        cache.cache_clear()
    try:
        yield
    finally:
        for cache in caches:
            cache.cache_clear()


@contextmanager
def forced_open(share, status_for):
    """Make the compiled code itself leave a share of its rows open.

    `status_for(task, output)` gives their status in each `CompiledTask`, or None for no change.
    """
    compile_plainly = CompiledTask._compile

    def compile_with_forcing(task, call):
        program = compile_plainly(task, call)
        if program and (status := status_for(task, call[0])):
            plan = program._plan
            program._settings = np.r_[share, status, 0, plan["convert"], program._settings]
            plan["settings"] = program._settings[_COUNT - 1 :].ctypes.data + 8
            plan["convert"] = stage_address(_leave_rows_open, numba_types(task.effort.dtype)[:1])
        return program

    with mock.patch.object(CompiledTask, "_compile", compile_with_forcing), fresh_kernels():
        yield


@contextmanager
def counted_routes():
    """Count the rows that each attempt leaves open, and those that the array code then takes."""
    counts, next_stage, by_array_code = Counter(), open_rows._next_stage, open_rows.by_array_code

    def count_stage(task, status, request):
        counts[f"{STATUS_NAMES[status]} in {task.effort.dtype}"] += len(request.scores)
        if status == UNSOLVED and task.effort.dtype == np.float64:
            retry = task.in_float64(is_retry=True).stages.solve
            counts["surer method"] += len(request.scores) * (retry is not task.stages.solve)
        return next_stage(task, status, request)

    def count_array_code(solver, request):
        counts[type(solver).__name__] += len(request.scores)
        counts["array code"] += len(request.scores)
        return by_array_code(solver, request)

    with mock.patch.multiple(open_rows, _next_stage=count_stage, by_array_code=count_array_code):
        yield counts
