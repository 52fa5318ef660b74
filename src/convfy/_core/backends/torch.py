"""The torch back end."""

import os
import weakref
from collections.abc import Callable
from typing import Any

import array_api_compat.torch
import numpy as np
import torch
from torch import Tensor

from convfy._core.backends.base import Array, Backend, HessianProduct
from convfy._core.backends.torch_private import (
    is_transformed,
    is_vmapped,
    openmp_team,
    outside_transforms,
)
from convfy._core.backends.torch_rules import (
    Conjugate,
    Mean,
    Opaque,
    Undifferentiated,
    without_autocast,
)
from convfy._core.threads import Threads


class _TorchThreads(Threads):
    """As many threads as `torch.set_num_threads` allows, and torch's own where possible.

    After each operation torch's OpenMP workers spin for milliseconds, so a second pool would find
    the cores taken.
    """

    def __init__(self) -> None:
        self.team = openmp_team()
        if self.team:
            # A forked child would wait for ever on its parent's workers.
            os.register_at_fork(after_in_child=lambda: setattr(self, "team", 0))

    def limit(self) -> int:
        return torch.get_num_threads()


class TorchBackend(Backend):
    xp = array_api_compat.torch
    threads = _TorchThreads()

    def __init__(self) -> None:
        self._constants: dict[tuple[int, torch.device], Tensor] = {}

    def asarray(self, values: object, like: Array = None) -> Array:
        if not isinstance(values, Tensor):
            # torch cannot share memory that is read-only or runs backwards.
            values = torch.from_numpy(np.require(values, requirements=["C", "W", "E"]))
        if like is None:
            return values
        # Apple's GPUs refuse float64, so it is narrowed before it is sent.
        values = values.to(self.widest(like)) if values.dtype == torch.float64 else values
        return values.to(like.device)

    def constant(self, values: np.ndarray, like: Array) -> Array:
        key = (id(values), like.device)
        if key not in self._constants:
            # The copy outlives this call, so it must not belong to inference mode or a transform.
            with torch.inference_mode(False), outside_transforms():
                table = torch.tensor(values, dtype=self.widest(like), device=like.device)
            self._constants[key] = table
            weakref.finalize(values, self._constants.pop, key, None)
        return self._constants[key]

    def widest(self, like: Array) -> Any:
        return torch.float32 if like.device.type == "mps" else torch.float64

    def device(self, array: Array) -> Any:
        return array.device

    def detach(self, array: Array) -> Array:
        return array.detach()

    def readable(self, array: Array) -> bool:
        return array.is_cpu and not torch.compiler.is_compiling() and not is_vmapped(array)

    def is_differentiated(self, *arrays: Array) -> bool:
        return is_transformed() or (
            torch.is_grad_enabled() and any(getattr(it, "requires_grad", False) for it in arrays)
        )

    def on_host(self, array: Array) -> bool:
        return bool(array.is_cpu)

    def to_host(self, array: Array) -> np.ndarray:
        # NumPy has no bfloat16.
        array = array.float() if array.dtype is torch.bfloat16 else array
        # Forcing is slow, and only needed to leave a graph or a device.
        view: np.ndarray = array.numpy(force=torch.is_grad_enabled() or not array.is_cpu)
        return view

    def from_host(self, array: np.ndarray) -> Array:
        return torch.from_numpy(array)

    def bits_to_host(self, array: Array) -> np.ndarray:
        bits: np.ndarray = array.view(torch.int16).numpy()
        return bits

    def bits_from_host(self, bits: np.ndarray) -> Array:
        return torch.from_numpy(bits).view(torch.bfloat16)

    def uniform(self, rng: Any, shape: tuple[int, ...], like: Array) -> Array:
        if rng is None or isinstance(rng, torch.Generator):
            device = like.device if rng is None else rng.device
            return torch.rand(shape, generator=rng, dtype=like.dtype, device=device).to(like)
        return super().uniform(rng, shape, like)

    def opaque(self, function: Callable[..., tuple[Array, ...]], *arrays: Array) -> Any:
        return Opaque.apply(function, *(array.detach() for array in arrays))

    def through_numpy(
        self, function: Callable[..., tuple[np.ndarray, ...]], *arrays: Array, name: str
    ) -> Any:
        def on_host(*tensors: Tensor) -> tuple[Tensor, ...]:
            results = function(*map(self.to_host, tensors))
            return tuple(self.asarray(np.array(result), tensors[0]) for result in results)

        return self.opaque(on_host, *arrays)

    def undifferentiated(self, array: Array, name: str) -> Array:
        return Undifferentiated.apply(array, name) if self.is_differentiated(array) else array

    def with_derivatives(
        self, hvp: HessianProduct, table: Array, scores: Array, conjugate: Array, mean: Array
    ) -> tuple[Array, Array]:
        if not self.is_differentiated(scores):
            return conjugate, mean
        point = hvp, table, scores, mean
        return Conjugate.apply(*point, conjugate), Mean.apply(*point)

    def matmul(self, left: Array, right: Array) -> Array:
        # Neither autocast nor the setting for float32 products touches float64.
        wide = self.widest(left)
        with without_autocast(left):
            return (left.to(wide) @ right.to(wide)).to(left.dtype)

    def scatter(self, indices: Array, values: Array, size: int) -> Array:
        blank = torch.zeros((*indices.shape[:-1], size), dtype=values.dtype, device=indices.device)
        return blank.scatter(-1, indices, values.expand(indices.shape))

    def running_max(self, values: Array) -> Array:
        return torch.cummax(values, 1).values


TORCH = TorchBackend()
