"""Calling NumPy code from an XLA program on the CPU, through XLA's foreign function interface.

JAX's own callbacks would keep the user's whole program out of the compilation cache. A custom call
is only a name and a number in the program. The structures are those of `xla/ffi/api/c_api.h`.
"""

import atexit
import ctypes
import math
import threading
import zlib
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import jax
import numba
import numpy as np

from convfy._arrays.backend import RowFunction

# A call's first operand is the key of its function.
_functions: dict[int, RowFunction] = {}
_lock = threading.Lock()

_API_VERSION = 0, 3
_INTERNAL_ERROR = 13
_DTYPES = {4: "int32", 5: "int64", 11: "float32", 12: "float64"}
_NO_REPLY = -1


def _struct(**fields: Any) -> Any:
    """Every structure starts with its size and a list of extensions."""
    members = [("struct_size", c_size_t), ("extension", c_void_p), *fields.items()]
    return type("Struct", (ctypes.Structure,), {"_fields_": members})


_Version = _struct(major=c_int, minor=c_int)
_Error = _struct(message=c_char_p, code=c_int)
_Api = _struct(version=_Version, internal=c_void_p, new_error=ctypes.CFUNCTYPE(c_void_p, c_void_p))
_Buffer = _struct(dtype=c_int, data=c_void_p, rank=c_int64, shape=POINTER(c_int64))
_Buffers = _struct(count=c_int64, kinds=c_void_p, buffers=POINTER(POINTER(_Buffer)))
_Frame = _struct(api=POINTER(_Api), context=c_void_p, stage=c_int, given=_Buffers, results=_Buffers)


class _Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("version", _Version), ("traits", ctypes.c_uint32))


_MetadataRequest = _struct(next=c_void_p, metadata=POINTER(_Metadata))


def _arrays(listed: Any) -> list[np.ndarray]:
    arrays = []
    for place in range(listed.count):
        buffer = listed.buffers[place][0]
        shape, dtype = buffer.shape[: buffer.rank], np.dtype(_DTYPES[buffer.dtype])
        address = buffer.data or 1  # an empty buffer may have none, and ctypes needs one
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
        arrays.append(np.ndarray(shape, dtype, memoryview(memory)))
    return arrays


@ctypes.CFUNCTYPE(None, c_size_t, c_void_p)
def _answer(address: int, reply: int) -> None:
    """Serve a call frame, and write 0 or the address of an error to `reply`."""
    frame, error = _Frame.from_address(address), 0
    try:
        if frame.extension:  # XLA asks, once, which version the handler was written for
            version = _MetadataRequest.from_address(frame.extension).metadata[0].version
            version.struct_size = ctypes.sizeof(_Version)
            version.major, version.minor = _API_VERSION
        else:
            key, *given = _arrays(frame.given)
            _functions[int(key)].on_host(given, _arrays(frame.results))
    except KeyboardInterrupt:
        return
    except BaseException as cause:  # XLA raises it in the caller's thread
        message = f"{type(cause).__name__}: {cause}".encode()
        details = _Error(ctypes.sizeof(_Error), None, message, _INTERNAL_ERROR)
        error = frame.api[0].new_error(ctypes.addressof(details))
    c_int64.from_address(reply).value = error


_interrupt = ctypes.CFUNCTYPE(None)(("PyErr_SetInterrupt", ctypes.pythonapi))


def _handle(frame: int) -> int:
    # Ctrl-C can end a Python callback even before its first line, with an undefined result.
    # So this compiled function calls again, and passes the Ctrl-C on.
    reply, calls = np.full(1, _NO_REPLY), 0
    while reply[0] == _NO_REPLY:
        _answer(frame, reply.ctypes.data)
        calls += 1
    if calls > 1:
        _interrupt()
    return int(reply[0])


def key_of(function: RowFunction) -> int:
    """Register a function. Other processes give it the same key, and so find the cached program."""
    key = zlib.crc32(repr(function).encode()) >> 2  # well within an int32
    with _lock:
        while _functions.setdefault(key, function) != function:
            key += 1
    return key


@cache
def registered_target() -> tuple[str, object]:
    """Return the name of the custom call, and the handler that must stay alive for it."""
    handler = numba.cfunc("intp(uintp)")(_handle)
    jax.ffi.register_ffi_target("convfy_host_call", jax.ffi.pycapsule(handler.ctypes), "cpu")
    atexit.register(_wait_for_programs)
    return "convfy_host_call", handler


def _wait_for_programs() -> None:
    """JAX's own exit would wait for running programs with the GIL held, which their calls need."""
    for device in jax.local_devices(backend="cpu"):
        # A device runs its programs in order.
        (jax.device_put(np.float32(0), device) + 1).block_until_ready()
