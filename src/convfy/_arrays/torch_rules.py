"""The autograd functions through which the torch back end is differentiated and batched."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from convfy._arrays.backend import HessianProduct
from convfy._arrays.torch_private import forward_mode


def without_autocast(like: Tensor) -> torch.autocast:
    """Return a context in which operations on the device of `like` keep their types."""
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)


class Opaque(torch.autograd.Function):
    """Hands plain tensors to a function, whatever `torch.func` has wrapped them in."""

    @staticmethod
    def forward(function: Callable[..., tuple[Tensor, ...]], *arrays: Tensor) -> Any:
        with without_autocast(arrays[0]):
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
        results = Opaque.apply(function, *(array.flatten(0, 1) for array in batched))
        return tuple(result.unflatten(0, batched[0].shape[:2]) for result in results), 0


@contextmanager
def _outer_forward_mode(ctx: Any) -> Iterator[list[Tensor]]:
    """Let an enclosing `jvp` follow a `jvp` rule, and yield the saved tensors without tangents.

    torch runs these rules with forward mode off, which makes a `jvp` of a `jvp` silently zero.
    """
    with forward_mode():
        yield [forward_ad.unpack_dual(saved).primal for saved in ctx.saved_tensors]


class Undifferentiated(torch.autograd.Function):
    """The identity, for an argument in which the loss has no derivative."""

    generate_vmap_rule = True

    @staticmethod
    def forward(array: Tensor, name: str) -> Tensor:
        return array.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.name = inputs[1]
        if ctx.needs_input_grad[0]:
            Undifferentiated.jvp(ctx)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError(f"the loss has no derivative in {ctx.name}: detach them")


class Mean(torch.autograd.Function):
    """The mean as a function of the scores.

    Its Jacobian is written in terms of this same function, which makes every order right.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(hvp: HessianProduct, table: Tensor, scores: Tensor, mean: Tensor) -> Tensor:
        return mean.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.hvp = inputs[0]
        ctx.save_for_backward(*inputs[1:4])
        ctx.save_for_forward(*inputs[1:4])

    @staticmethod
    def backward(ctx: Any, vector: Tensor) -> Any:
        saved = ctx.saved_tensors
        return None, None, ctx.hvp(*saved[:2], Mean.apply(ctx.hvp, *saved), vector), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        with _outer_forward_mode(ctx) as saved:
            return ctx.hvp(*saved[:2], Mean.apply(ctx.hvp, *saved), tangents[2])


class Conjugate(torch.autograd.Function):
    """The conjugate as a function of the scores. Its gradient is the mean."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        hvp: HessianProduct, table: Tensor, scores: Tensor, mean: Tensor, conjugate: Tensor
    ) -> Tensor:
        return conjugate.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        Mean.setup_context(ctx, inputs, output)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> Any:
        return None, None, weight[..., None] * Mean.apply(ctx.hvp, *ctx.saved_tensors), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        with _outer_forward_mode(ctx) as saved:
            return (Mean.apply(ctx.hvp, *saved) * tangents[2]).sum(-1)
