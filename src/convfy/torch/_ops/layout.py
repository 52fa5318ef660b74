"""Laying scores out for a kernel: with the classes on any axis, or sharded as a `DTensor`."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convfy._arrays.scores import join_axes
from convfy._arrays.torch import TORCH


def is_sharded(tensor: object) -> bool:
    """Tell whether `tensor` is a `DTensor`, without importing torch's distributed package."""
    return type(tensor).__name__ == "DTensor"


class RowShards(NamedTuple):
    """How the rows of a `DTensor` of scores are spread over its mesh."""

    mesh: Any
    axis: int
    batch: tuple[int, ...]
    sharded: tuple[int | None, ...]
    """For each axis of the mesh, the batch axis that it cuts."""

    @classmethod
    def of(cls, input: Any, axis: int) -> "RowShards":
        dims = [it.dim % input.ndim if it.is_shard() else axis for it in input.placements]
        sharded = tuple(None if dim == axis else dim - (dim > axis) for dim in dims)
        batch = (*input.shape[:axis], *input.shape[axis + 1 :])
        return cls(input.device_mesh, axis, batch, sharded)

    def to_local(
        self, input: Any, target: Any, weight: Any, costs: Any
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """Return this process's part of each argument that is not None."""
        is_along_axis = target is not None and target.ndim == input.ndim
        return (
            self._local("input", input, True),
            self._local("target", target, is_along_axis),
            weight.full_tensor() if is_sharded(weight) else weight,
            self._local("costs", costs, False),
        )

    def from_rows(self, result: Tensor, is_along_axis: bool = False) -> Tensor:
        """Join the processes' results. Any axis of their own is the scores' or else the last."""
        from torch.distributed.tensor import DTensor

        shape = list(self.batch)
        if result.ndim > len(shape):
            own = self.axis if is_along_axis else len(shape)
            shape.insert(own, result.shape[own])
        stride = torch.empty(shape, device="meta").stride()
        placements = self._placements(is_along_axis)
        return DTensor.from_local(
            result.contiguous(), self.mesh, placements, shape=torch.Size(shape), stride=stride
        )

    def reduced(self, total: Tensor, count: Tensor | None) -> Tensor:
        """Add up the processes' losses, and divide by the sum of any counts."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        parts = [Replicate() if dim is None else Partial() for dim in self.sharded]
        sums = torch.stack([total, torch.zeros_like(total) if count is None else count])
        whole = DTensor.from_local(sums, self.mesh, parts).full_tensor()
        loss = whole[0] / torch.where(whole[1] == 0, 1.0, whole[1])
        return DTensor.from_local(loss, self.mesh, [Replicate() for _ in parts])

    def _local(self, name: str, tensor: Any, is_along_axis: bool) -> Any:
        if tensor is None:
            return None
        if not is_sharded(tensor):
            raise TypeError(f"input is a DTensor, so {name} must be one too")
        return tensor.redistribute(self.mesh, self._placements(is_along_axis)).to_local()

    def _placements(self, is_along_axis: bool) -> list[Any]:
        from torch.distributed.tensor import Replicate, Shard

        return [
            Replicate() if dim is None else Shard(dim + (is_along_axis and dim >= self.axis))
            for dim in self.sharded
        ]


class Layout(NamedTuple):
    """How an input, with its classes on any axis, becomes (N, C) or (N, C, L) without a copy."""

    axis: int
    batch: tuple[int, ...]
    """The input's shape without that axis."""
    has_inner_axis: bool

    @classmethod
    def of(cls, input: Tensor, dim: int) -> "Layout":
        if not isinstance(input, Tensor) or not input.is_floating_point():
            found = input.dtype if isinstance(input, Tensor) else type(input)
            raise TypeError(f"input must be a floating-point tensor, got {found}")
        if input.ndim == 2 and dim == 1:
            return cls(1, (input.shape[0],), False)
        axis = 0 if input.ndim == dim == 1 else dim
        if not -input.ndim <= axis < input.ndim:
            raise ValueError(f"dim={dim} is no axis of an input of shape {tuple(input.shape)}")
        axis %= input.ndim
        # The classes of a transposed or channels-last tensor lie side by side in memory.
        has_inner_axis = axis < input.ndim - 1 and input.stride(axis) != 1
        return cls(axis, (*input.shape[:axis], *input.shape[axis + 1 :]), has_inner_axis)

    def to_kernel(self, tensor: Tensor) -> Tensor:
        """Lay out the input, or a target that has a row along the same axis."""
        axis, batch, _ = self
        if axis == len(batch) == 1:
            return tensor
        width = tensor.shape[axis]
        if self.has_inner_axis:
            return tensor.reshape(math.prod(batch[:axis]), width, math.prod(batch[axis:]))
        return tensor.movedim(axis, -1).reshape(math.prod(batch), width)

    def from_kernel(self, result: Tensor) -> Tensor:
        """Give a result the input's batch axes, and put any row of it along the input's axis."""
        axis, batch = self.axis, self.batch
        if len(batch) == 1 and axis == 1:
            return result
        if result.ndim == 3 and self.has_inner_axis:
            return result.reshape(*batch[:axis], result.shape[1], *batch[axis:])
        shaped = result.reshape((*batch, *result.shape[1:]))
        return shaped.movedim(-1, axis) if result.ndim == 2 else shaped

    def costs_to_kernel(self, costs: Tensor | None, input: Tensor) -> Tensor | None:
        """Check the shape of any costs per row, and join their batch axes."""
        if costs is None:
            return None
        costs, size = TORCH.asarray(costs, input), input.shape[self.axis]
        if costs.shape[:-1] != (*self.batch, size):
            raise ValueError(
                f"costs must have shape {(*self.batch, size, costs.shape[-1])}, as "
                f"[..., true class, decision], got {tuple(costs.shape)}"
            )
        return join_axes(costs, len(self.batch))
