"""Compiling stages on first use, with a cache on disk, and calling them by address.

Each stage is compiled and cached alone. So the time to compile grows with the sum of the tasks,
entropies and types in use and not with their product, and a call compiles only what it needs.
"""

import hashlib
import os
import pickle
import threading
from collections.abc import Callable
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable
from types import FunctionType
from typing import Any, TypeVar

import numba
import numpy as np
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic, is_jitted

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they can do without reference counts (_nrt).
OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}

# A child process would inherit Numba's lock, held for ever, from a fork during compilation.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def inlined(function: Function) -> Function:
    """Mark a function that kernels call."""
    wrapped: Function = numba.njit(function, forceinline=True, no_cpython_wrapper=True, **OPTIONS)
    return wrapped


def writes(dtype: Any, axes: int) -> Any:
    """Return the type of a contiguous array."""
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), axes, "C")


def compiled(
    function: Any, arguments: tuple[Any, ...], name: Any, from_python: bool = True, **names: Any
) -> Any:
    """Compile `function` with these global `names`, or load it from the cache.

    It is cached under the module and name of `name`, which may be another function.
    """
    # Numba's cache sees only the function's own file, and two processes that store different
    # signatures under one name can mix them up. A name for each version and signature cures both.
    version = hashlib.sha256(_sources() + repr(arguments).encode()).hexdigest()[:16]
    copy = FunctionType(function.__code__, function.__globals__ | names, function.__name__)
    copy.__qualname__ = f"{name.__module__.rpartition('.')[2]}_{name.__name__}_{version}"
    if not is_jitted(numba.njit(copy)):
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    options = OPTIONS | {"no_cpython_wrapper": not from_python}
    with _lock:
        try:
            return _through_cache(numba.njit(cache=True, **options)(copy), arguments)
        except (RuntimeError, OSError):  # no folder can take the cache
            return numba.njit(arguments, **options)(copy)


def unchecked(function: Any) -> Any:
    """Return the way into a compiled function that does not check its arguments' types."""
    (result,) = function.overloads.values()
    return result.entry_point


def _through_cache(kernel: Any, arguments: tuple[Any, ...]) -> Any:
    try:
        kernel.compile(arguments)
    except (EOFError, pickle.UnpicklingError):  # a file was cut, as by a full disk
        kernel.recompile()  # this empties the cache's index
        kernel.compile(arguments)
    kernel.disable_compile()
    return kernel


@cache
def _sources() -> bytes:
    """Return the source of the CPU kernels, and of the constants that they compile in."""
    package = resources.files("convfy")
    parts = "_kernels/cpu", "_solvers/limits.py", "_arrays/scores.py"
    return b"".join(_modules_in(package / part) for part in parts)


def _modules_in(place: Traversable) -> bytes:
    if place.is_dir():
        return b"".join(map(_modules_in, sorted(place.iterdir(), key=lambda it: it.name)))
    return place.read_bytes() if place.name.endswith(".py") else b""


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
