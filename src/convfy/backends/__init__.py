"""What NumPy, torch and JAX do differently, beyond the array API standard."""

import sys
from functools import cache
from typing import Any

from convfy.backends.base import Array, Backend

__all__ = ["Array", "Backend", "backend_of", "namespace"]


def backend_of(array: object) -> Backend:
    """Return the back end of `array`. Lists, scalars and tables count as NumPy."""
    # A framework that was never imported cannot have made the array.
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return _torch()
    if (jax := sys.modules.get("jax")) and isinstance(array, jax.Array):
        return _jax()
    return _numpy()


def namespace(array: object) -> Any:
    """Return the array API namespace of `array`."""
    return backend_of(array).xp


@cache
def _numpy() -> Backend:
    return Backend()


@cache
def _torch() -> Backend:
    from convfy.backends.torch import TorchBackend

    return TorchBackend()


@cache
def _jax() -> Backend:
    from convfy.backends.jax import JaxBackend

    return JaxBackend()
