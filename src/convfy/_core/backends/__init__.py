"""What NumPy, torch and JAX do differently, beyond the array API standard."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from convfy._core.backends.base import Array, Backend

__all__ = ["Array", "Backend", "Method", "backend_of", "keeps_sharding", "namespace"]

Method = TypeVar("Method", bound=Callable[..., Any])

_NUMPY = Backend()
_BY_TYPE: dict[type, Backend] = {}


def backend_of(array: object) -> Backend:
    """Return the back end of `array`. Lists, scalars and tables count as NumPy."""
    if (backend := _BY_TYPE.get(type(array))) is None:
        backend = _BY_TYPE[type(array)] = _find_backend(array)
    return backend


def _find_backend(array: object) -> Backend:
    # A framework that was never imported cannot have made the array.
    if (torch := sys.modules.get("torch")) is not None and isinstance(array, torch.Tensor):
        from convfy._core.backends.torch import TORCH

        return TORCH
    if (jax := sys.modules.get("jax")) is not None and isinstance(array, jax.Array):
        from convfy._core.backends.jax import JAX

        return JAX
    return _NUMPY


def keeps_sharding(method: Method) -> Method:
    """Let a method whose first argument is a batch of rows take one that is spread over devices."""
    first = method.__code__.co_varnames[1]

    @wraps(method)
    def call(self: object, *arguments: Any, **options: Any) -> Any:
        backend = backend_of(arguments[0] if arguments else options.get(first))
        return backend.sharded_call(method, self, *arguments, **options)

    return cast(Method, call)


def namespace(array: object) -> Any:
    """Return the array API namespace of `array`."""
    return backend_of(array).xp
