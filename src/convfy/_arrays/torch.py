"""The torch back end."""

import os
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import array_api_compat.torch
import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from convfy._arrays.backend import PASSES_IN_A_SORT, Backend, Device, HessianProduct
from convfy._arrays.threads import Threads
from convfy._arrays.torch_private import is_transformed, is_vmapped, openmp_team
from convfy._arrays.torch_rules import Conjugate, Mean, Opaque, Undifferentiated, without_autocast
from convfy._arrays.types import SameArray

Result = TypeVar("Result")


def working_dtype(scores: Tensor) -> torch.dtype:
    """Return the type in which floating-point scores are solved, and their loss is returned."""
    return torch.float64 if scores.dtype == torch.float64 else torch.float32


def run_outside_tracing(function: Callable[[], Result], device: torch.device) -> Result:
    """Run set-up work, whose result outlives the present call, in a thread of its own.

    Transforms, tracing, inference mode, autocast and the memory pool of a CUDA graph all belong
    to a thread, so none of them reaches it.
    """
    if _is_capturing(device):
        raise RuntimeError(
            "run the loss once, with the same options, before capturing a CUDA graph"
        )
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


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
        self._constants: dict[tuple[int, torch.device, torch.dtype], Tensor] = {}
        self._captured: dict[int, Tensor] = {}

    def asarray(self, values: object, like: SameArray | None = None) -> SameArray:
        if not isinstance(values, Tensor):
            # torch cannot share memory that is read-only or runs backwards.
            values = torch.from_numpy(np.require(values, requirements=["C", "W", "E"]))
        if like is None:
            return values
        # Apple's GPUs refuse float64, so it is narrowed before it is sent.
        values = values.to(self.widest(like)) if values.dtype == torch.float64 else values
        return values.to(like.device)

    def constant(self, values: np.ndarray, like: SameArray, dtype: Any = None) -> SameArray:
        _, device, dtype = key = id(values), like.device, dtype or self.widest(like)
        if (table := self._constants.get(key)) is None:
            copy = partial(torch.tensor, values, dtype=dtype, device=device)
            table = self._constants[key] = run_outside_tracing(copy, device)
            weakref.finalize(values, self._constants.pop, key, None)
        if _is_capturing(device):  # a graph keeps only the address
            self._captured[id(table)] = table
        return table

    def widest(self, like: SameArray) -> Any:
        return torch.float32 if like.device.type == "mps" else torch.float64

    def device(self, array: SameArray) -> Any:
        return array.device

    def detach(self, array: SameArray) -> SameArray:
        return array.detach()

    def readable(self, array: SameArray) -> bool:
        return array.is_cpu and not torch.compiler.is_compiling() and not is_vmapped(array)

    def is_differentiated(self, *arrays: SameArray) -> bool:
        return is_transformed() or (
            torch.is_grad_enabled() and any(getattr(it, "requires_grad", False) for it in arrays)
        )

    def is_variable(self, array: SameArray) -> bool:
        is_learned = torch.is_grad_enabled() and array.requires_grad
        is_wrapped = torch.func.debug_unwrap(array) is not array
        return bool(is_learned or is_wrapped or unpack_dual(array).tangent is not None)

    def kernel_device(self, array: SameArray) -> Device:
        return "cpu" if array.is_cpu else "cuda" if array.is_cuda else "other"

    def to_host(self, array: SameArray) -> np.ndarray:
        # NumPy has no bfloat16.
        array = array.float() if array.dtype is torch.bfloat16 else array
        # Forcing is slow, and only needed to leave a graph or a device.
        is_plain = array.is_cpu and not torch.is_grad_enabled()
        view: np.ndarray = array.numpy() if is_plain else array.numpy(force=True)
        return view

    def from_host(self, array: np.ndarray) -> SameArray:
        return torch.from_numpy(array)

    def bits_to_host(self, array: SameArray) -> np.ndarray:
        bits: np.ndarray = array.view(torch.int16).numpy()
        return bits

    def bits_from_host(self, bits: np.ndarray) -> SameArray:
        return torch.from_numpy(bits).view(torch.bfloat16)

    def uniform(self, rng: Any, shape: tuple[int, ...], like: SameArray) -> SameArray:
        if rng is None or isinstance(rng, torch.Generator):
            device = like.device if rng is None else rng.device
            return torch.rand(shape, generator=rng, dtype=like.dtype, device=device).to(like)
        return super().uniform(rng, shape, like)

    def without_autodiff(
        self, function: Callable[..., tuple[SameArray, ...]], *arrays: SameArray
    ) -> Any:
        return Opaque.apply(function, *(array.detach() for array in arrays))

    def call_on_host(
        self, function: Callable[..., tuple[np.ndarray, ...]], array: SameArray
    ) -> Any:
        def on_host(tensor: Tensor) -> tuple[Tensor, ...]:
            return tuple(
                self.asarray(np.array(it), tensor) for it in function(self.to_host(tensor))
            )

        return self.without_autodiff(on_host, array)

    def undifferentiated(self, array: SameArray, name: str) -> SameArray:
        return Undifferentiated.apply(array, name) if self.is_differentiated(array) else array

    def with_derivatives(
        self,
        hvp: HessianProduct,
        table: SameArray,
        scores: SameArray,
        conjugate: SameArray,
        mean: SameArray,
    ) -> tuple[SameArray, SameArray]:
        if not self.is_differentiated(scores):
            return conjugate, mean
        point = hvp, table, scores, mean
        return Conjugate.apply(*point, conjugate), Mean.apply(*point)

    def matmul(self, left: SameArray, right: SameArray) -> SameArray:
        # Neither autocast nor the setting for float32 products touches float64.
        wide = self.widest(left)
        with without_autocast(left):
            return (left.to(wide) @ right.to(wide)).to(left.dtype)

    def at_least(self, values: SameArray, floor: float) -> SameArray:
        return values.clamp(min=floor)

    def at_most(self, values: SameArray, ceiling: float) -> SameArray:
        return values.clamp(max=ceiling)

    def take(self, values: SameArray, indices: SameArray) -> SameArray:
        if values.ndim > 2:
            return super().take(values, indices)
        return values.gather(1, indices.long().expand(values.shape[0], -1))

    def scatter(self, indices: SameArray, values: SameArray, size: int) -> SameArray:
        blank = torch.zeros((*indices.shape[:-1], size), dtype=values.dtype, device=indices.device)
        return blank.scatter(-1, indices, values.expand(indices.shape))

    def row_max(self, values: SameArray) -> SameArray:
        return torch.amax(values, -1, keepdim=True)

    def top_k_values(self, values: SameArray, count: int) -> SameArray:
        return torch.topk(values, count).values

    def top_k_indices(self, values: SameArray, count: int) -> SameArray:
        # `torch.topk` would break ties by chance.
        if count > PASSES_IN_A_SORT or not values.is_cpu or not values.is_floating_point():
            return super().top_k_indices(values, count)
        rest, found = values.nan_to_num(torch.finfo(values.dtype).min), []
        for _ in range(min(count, values.shape[-1])):
            found.append(rest.argmax(-1, keepdim=True))
            rest = rest.scatter(-1, found[-1], -torch.inf)
        return torch.cat(found, -1)

    def group_sums(self, values: SameArray, groups: np.ndarray) -> SameArray:
        blank = values.new_zeros((len(values), int(groups[-1]) + 1))
        return blank.index_add(1, self.constant(groups, values, torch.int64), values)

    def group_maxima(self, values: SameArray, groups: np.ndarray) -> SameArray:
        blank = values.new_zeros((len(values), int(groups[-1]) + 1))
        places = self.constant(groups, values, torch.int64).expand(values.shape)
        return blank.scatter_reduce(1, places, values, "amax", include_self=False)

    def running_max(self, values: SameArray) -> SameArray:
        return torch.cummax(values, 1).values


TORCH = TorchBackend()
