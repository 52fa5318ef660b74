"""Compiled functions that call each other by address.

Each stage is compiled and cached alone. So the time to compile grows with the sum of the tasks,
entropies and types in use and not with their product, and a call compiles only what it needs.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic

from convfy._kernels.cpu.runtime.compiling import compiled

Stage = Callable[..., None]


def stage_address(stage: Stage, arguments: tuple[Any, ...]) -> int:
    """Compile `stage` for these Numba types, and return its address for `call`."""
    (result,) = _compiled(stage, arguments).overloads.values()
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


@cache
def _compiled(stage: Stage, arguments: tuple[Any, ...]) -> Any:
    return compiled(stage, arguments, stage, from_python=False)


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call the stage at `address` with a tuple of arguments, which nothing checks against it."""
    kinds = [types.unliteral(kind) for kind in arguments]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = context.call_conv.get_function_type(types.none, kinds)
        # Numba's functions first take places for a result and for an exception.
        places = [cgutils.alloca_once(builder, pointer.pointee) for pointer in kind.args[:2]]
        items = cgutils.unpack_tuple(builder, values[1])
        packed = context.get_arg_packer(kinds).as_arguments(builder, items)
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), [*places, *packed])
        return context.get_dummy_value()

    return types.none(types.int64, arguments), emit


def record_reader(dtype: np.dtype) -> Any:
    """Return an intrinsic that gives the record of this type at an address."""
    record = from_dtype(dtype)

    def read(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(record))

        return record(types.int64), emit

    return intrinsic(read)
