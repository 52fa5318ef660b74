"""The torch back end."""

import ctypes
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import array_api_compat.torch
import numpy as np
import torch
from torch import Tensor
from torch._C._functorch import get_unwrapped, is_batchedtensor, is_functorch_wrapped_tensor
from torch.autograd import forward_ad

from convfy.backends.base import Array, Backend, HessianProduct
from convfy.threads import Threads


class _TorchThreads(Threads):
    """As many threads as `torch.set_num_threads` allows, and torch's own where possible.

    After each operation torch's OpenMP workers spin for milliseconds, so a second pool would find
    the cores taken.
    """

    def __init__(self) -> None:
        if parallel := getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None):
            self.team = ctypes.cast(parallel, ctypes.c_void_p).value or 0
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
        return values if like is None else values.to(like.device)

    def constant(self, values: np.ndarray, like: Array) -> Array:
        key = (id(values), like.device)
        if key not in self._constants:
            # The copy outlives this call, so it must not belong to inference mode or a transform.
            with torch.inference_mode(False), torch._C._DisableFuncTorch():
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
        while is_functorch_wrapped_tensor(array):
            if is_batchedtensor(array):
                return False
            array = get_unwrapped(array)
        return bool(array.is_cpu)

    def is_differentiated(self, array: Array) -> bool:
        return (array.requires_grad and torch.is_grad_enabled()) or is_transformed()

    def on_host(self, array: Array) -> bool:
        return bool(array.is_cpu)

    def to_host(self, array: Array) -> np.ndarray:
        # NumPy has no bfloat16.
        view: np.ndarray = (array.float() if array.dtype == torch.bfloat16 else array).numpy(
            force=True
        )
        return view

    def uniform(self, rng: Any, like: Array) -> Array:
        if rng is None or isinstance(rng, torch.Generator):
            device = like.device if rng is None else rng.device
            return torch.rand(like.shape, generator=rng, dtype=like.dtype, device=device).to(like)
        return super().uniform(rng, like)

    def opaque(self, function: Callable[..., tuple[Array, ...]], *arrays: Array) -> Any:
        return _Opaque.apply(function, *(array.detach() for array in arrays))

    def with_derivatives(
        self, scores: Array, conjugate: Array, mean: Array, hvp: HessianProduct
    ) -> tuple[Array, Array]:
        if not self.is_differentiated(scores):
            return conjugate, mean
        return _Conjugate.apply(scores, conjugate, mean, hvp), _Mean.apply(scores, mean, hvp)


TORCH = TorchBackend()


def is_transformed() -> bool:
    """Tell whether `torch.func` or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


class _Opaque(torch.autograd.Function):
    """Hands plain tensors to a function, whatever `torch.func` has wrapped them in."""

    @staticmethod
    def forward(function: Callable[..., tuple[Tensor, ...]], *arrays: Tensor) -> Any:
        with torch.autocast("cpu" if arrays[0].is_meta else arrays[0].device.type, enabled=False):
            return tuple(function(*arrays))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def vmap(info: Any, axes: Any, function: Any, *arrays: Tensor) -> Any:
        batched = [
            array.expand(info.batch_size, *array.shape) if axis is None else array.movedim(axis, 0)
            for array, axis in zip(arrays, axes[1:], strict=True)
        ]
        results = _Opaque.apply(function, *(array.flatten(0, 1) for array in batched))
        return tuple(result.unflatten(0, batched[0].shape[:2]) for result in results), 0


@contextmanager
def _outer_forward_mode(ctx: Any) -> Iterator[list[Tensor]]:
    """Let an enclosing `jvp` follow a `jvp` rule, and yield the saved tensors without tangents.

    torch runs these rules with forward mode off, which makes a `jvp` of a `jvp` silently zero.
    """
    with forward_ad._set_fwd_grad_enabled(True):
        yield [forward_ad.unpack_dual(saved).primal for saved in ctx.saved_tensors]


class _Mean(torch.autograd.Function):
    """The mean as a function of the scores.

    Its Jacobian is written in terms of this same function, which makes every order right.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(scores: Tensor, mean: Tensor, hvp: HessianProduct) -> Tensor:
        return mean.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        scores, mean, ctx.hvp = inputs
        ctx.save_for_backward(scores, mean)
        ctx.save_for_forward(scores, mean)

    @staticmethod
    def backward(ctx: Any, vector: Tensor) -> Any:
        scores, mean = ctx.saved_tensors
        return ctx.hvp(scores, _Mean.apply(scores, mean, ctx.hvp), vector), None, None

    @staticmethod
    def jvp(ctx: Any, vector: Tensor, *_: Any) -> Any:
        with _outer_forward_mode(ctx) as (scores, mean):
            return ctx.hvp(scores, _Mean.apply(scores, mean, ctx.hvp), vector)


class _Conjugate(torch.autograd.Function):
    """The conjugate as a function of the scores. Its gradient is the mean."""

    generate_vmap_rule = True

    @staticmethod
    def forward(scores: Tensor, conjugate: Tensor, mean: Tensor, hvp: HessianProduct) -> Tensor:
        return conjugate.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        scores, _, mean, ctx.hvp = inputs
        ctx.save_for_backward(scores, mean)
        ctx.save_for_forward(scores, mean)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> Any:
        scores, mean = ctx.saved_tensors
        return weight[..., None] * _Mean.apply(scores, mean, ctx.hvp), None, None, None

    @staticmethod
    def jvp(ctx: Any, vector: Tensor, *_: Any) -> Any:
        with _outer_forward_mode(ctx) as (scores, mean):
            return (_Mean.apply(scores, mean, ctx.hvp) * vector).sum(-1)
