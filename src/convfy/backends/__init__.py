"""What NumPy, torch and JAX do differently, beyond the array API standard."""

import sys
from typing import Any

import numpy as np

from convfy.backends.base import Array, Backend

__all__ = ["Array", "Backend", "backend_of", "namespace"]


_NUMPY = Backend()


def backend_of(array: object) -> Backend:
    """Return the back end of `array`. Lists, scalars and tables count as NumPy."""
    if type(array) is np.ndarray:
        return _NUMPY
    # A framework that was never imported cannot have made the array.
    if (torch := sys.modules.get("torch")) is not None and isinstance(array, torch.Tensor):
        from convfy.backends.torch import TORCH

        return TORCH
    if (jax := sys.modules.get("jax")) is not None and isinstance(array, jax.Array):
        from convfy.backends.jax import JAX

        return JAX
    return _NUMPY


def namespace(array: object) -> Any:
    """Return the array API namespace of `array`."""
    return backend_of(array).xp
