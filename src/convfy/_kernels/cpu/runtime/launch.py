"""Running a compiled function over all rows, on as many threads as pay."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import int64, types
from numba.core import cgutils
from numba.extending import intrinsic

from convfy._arrays.threads import Threads, run_interruptibly
from convfy._kernels.cpu.runtime.compiling import OPTIONS, compiled, unchecked, writes
from convfy._kernels.cpu.runtime.memory import ADDRESS
from convfy._kernels.cpu.runtime.simd import VECTOR_BYTES

# The least work, in nanoseconds, that gains from a thread: OpenMP's workers are already spinning,
# while the pool's must be woken and handed the GIL.
_WORK_FOR_TEAM = 15_000
_WORK_FOR_POOL = 100_000
# Compiled code does not see Ctrl-C. Past this much work the caller waits for it in Python, and
# threads claim parts short enough to stop between them.
_WORK_TO_WATCH = 500_000_000
_LONGEST_PART = 100_000_000
_PARTS_PER_THREAD = 8
_ROWS_IN_BLOCK = 16

_NEXT_ROW, _NEXT_THREAD, _TOTAL = range(3)
_INT64, _INT32 = ir.IntType(64), ir.IntType(32)


class RowKernel:
    """A function `work(*arguments, scratch, thread, first, last) -> int`, compiled on first use.

    It handles rows `first` to `last`, and may use `scratch[thread]`, which starts as zeros.
    """

    def __init__(self, work: Callable[..., int], scratch: Any, *arguments: Any) -> None:
        self._scratch = np.dtype(scratch)
        self._lanes = VECTOR_BYTES // self._scratch.itemsize
        packed = types.Tuple((*arguments, writes(scratch, 2)))
        self.compiled = compiled(
            _entry,
            (int64, int64, writes(np.int64, 1), int64, int64, packed),
            name=work,
            _take_parts=_take_parts_of(work),
        )
        self._entry = unchecked(self.compiled)

    def __call__(
        self,
        arguments: tuple[Any, ...],
        rows: int,
        nanoseconds: float,
        room: int,
        threads: Threads,
        slowest: float = 0.0,
    ) -> int:
        """Run over `rows` rows of about `nanoseconds` each, with `room` vectors of scratch.

        A function whose rows can take far longer, up to `slowest`, must give up
        once `scratch[0, -1]` is set.
        Returns the sum of what the function returns.
        """
        # One vector more for alignment, and one for the flag.
        progress, length = np.zeros(3, np.int64), (room + 2) * self._lanes
        work = _WORK_FOR_TEAM if threads.team else _WORK_FOR_POOL
        count = rows * nanoseconds / work
        count = min(int(count), rows, threads.limit()) if count >= 2 else 1
        is_long = rows * (nanoseconds + slowest) > _WORK_TO_WATCH
        if count == 1 and not is_long:
            scratch = np.zeros((1, length), self._scratch)
            return int(self._entry(0, 1, progress, rows, rows, (*arguments, scratch)))
        step = min(-(-rows // (count * _PARTS_PER_THREAD)), int(_LONGEST_PART / nanoseconds) + 1)
        step += -step % (_ROWS_IN_BLOCK if rows >= count * _ROWS_IN_BLOCK else 1)
        # OpenMP ends the workers that a smaller team leaves out, so the whole team is called.
        count = threads.limit() if threads.team else count
        scratch = np.zeros((min(count, -(-rows // step)), length), self._scratch)
        job = progress, step, rows, (*arguments, scratch)
        if threads.team:
            run = partial(self._entry, threads.team, count, *job)
        else:
            run = partial(threads.share, partial(self._entry, 0, 1, *job), count)

        def stop() -> None:
            progress[_NEXT_ROW], scratch[0, -1] = rows, 1

        if is_long:
            run_interruptibly(run, stop)
        else:
            run()
        return int(progress[_TOTAL])


_take_parts: Any = None  # each kernel's copy of `_entry` sees its own


def _entry(team: int, count: int, progress: Any, step: int, rows: int, arguments: Any) -> Any:
    _take_parts(team, count, (progress, step, rows, arguments))
    return progress[_TOTAL]


def _take_parts_of(work: Callable[..., int]) -> Any:
    """Return an intrinsic that takes parts of the rows, alone or on each thread of a team."""

    def take_parts(_: Any, team: Any, count: Any, job: Any) -> Any:
        signature = (*(int64 if kind == ADDRESS else kind for kind in job[3]), int64, int64, int64)
        function = numba.njit(signature, no_cpython_wrapper=True, **OPTIONS)(work)

        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            shared = cgutils.alloca_once_value(builder, values[2])
            loop = _emit_loop(
                context, builder.module, shared.type, job, function.overloads[signature]
            )
            with builder.if_else(cgutils.is_null(builder, values[0])) as (alone, in_team):
                with alone:
                    builder.call(loop, [shared])
                with in_team:
                    kind = ir.FunctionType(ir.VoidType(), [loop.type, shared.type, _INT32, _INT32])
                    parallel = builder.inttoptr(values[0], kind.as_pointer())
                    builder.call(
                        parallel, [loop, shared, builder.trunc(values[1], _INT32), _INT32(0)]
                    )
            return context.get_dummy_value()

        return types.none(team, count, job), emit

    return intrinsic(take_parts)


def _emit_loop(context: Any, module: Any, pointer: Any, job: Any, work: Any) -> Any:
    """Emit the function that each thread runs. It claims rows through atomic counters."""
    loop = ir.Function(module, ir.FunctionType(ir.VoidType(), [pointer]), "take_parts")
    loop.linkage = "internal"
    start, handle, end = (loop.append_basic_block(name) for name in ("start", "handle", "end"))
    builder = ir.IRBuilder(start)
    progress, step, rows, arguments = cgutils.unpack_tuple(builder, builder.load(loop.args[0]))
    counters = context.make_array(job[0])(context, builder, progress).data

    def add(counter: int, amount: Any) -> Any:
        return builder.atomic_rmw(
            "add", builder.gep(counters, [_INT64(counter)]), amount, "seq_cst"
        )

    first = cgutils.alloca_once_value(builder, add(_NEXT_ROW, step))
    # Only a thread that got a part is given a number, and with it a scratch space.
    has_part = builder.icmp_signed("<", builder.load(first), rows)
    thread = add(_NEXT_THREAD, builder.zext(has_part, _INT64))
    builder.cbranch(has_part, handle, end)

    builder.position_at_end(handle)
    last = builder.add(builder.load(first), step)
    last = builder.select(builder.icmp_signed("<", last, rows), last, rows)
    values = [*cgutils.unpack_tuple(builder, arguments), thread, builder.load(first), last]
    context.add_linking_libs([work.library])
    _, result = context.call_internal_no_propagate(builder, work.fndesc, work.signature, values)
    add(_TOTAL, result)
    builder.store(add(_NEXT_ROW, step), first)
    builder.cbranch(builder.icmp_signed("<", builder.load(first), rows), handle, end)

    builder.position_at_end(end)
    builder.ret_void()
    return loop
