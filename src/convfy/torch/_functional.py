"""`conv_fy_loss`: cross-entropy's arguments and shapes, checked and handed to a kernel."""

from typing import cast

import torch
from torch import Tensor

from convfy._arrays.scores import join_axes
from convfy._kernels.target import Reduction, Target
from convfy._problem import ScoreScale
from convfy.entropies import Entropy
from convfy.tasks import SingleLabelTask, Task
from convfy.torch._ops.layout import Layout, RowShards, is_sharded
from convfy.torch._ops.loss import loss_of
from convfy.torch._ops.settings import Settings


def conv_fy_loss(
    input: Tensor,
    target: Tensor,
    task: Task | None = None,
    *,
    strength: float | Tensor = 1.0,
    entropy: str | Entropy = "shannon",
    score_scale: ScoreScale = 1.0,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dim: int = 1,
    kernel: str = "auto",
    costs: Tensor | None = None,
) -> Tensor:
    """Compute the loss of `ConvFYLoss`, in place of `torch.nn.functional.cross_entropy`.

    >>> conv_fy_loss(torch.zeros(2, 3), torch.tensor([0, -100]))
    tensor(1.7653)
    """
    check_options(reduction, label_smoothing)
    settings, layout = Settings(task, strength, entropy, kernel, score_scale), Layout.of(input, dim)
    shards = None
    if is_sharded(input):
        shards = RowShards.of(input, layout.axis)
        input, target, weight, costs = shards.to_local(input, target, weight, costs)
        layout = Layout.of(input, dim)
    options = weight, ignore_index, label_smoothing, costs
    layout, checked = read_target(task, input, layout, target, *options)
    local = "sum" if shards and reduction == "mean" else cast(Reduction, reduction)
    loss = loss_of(settings, layout.to_kernel(input), checked, local)
    loss = layout.from_kernel(loss) if reduction == "none" else loss
    if shards is None:
        return loss
    if reduction == "none":
        return shards.from_rows(loss)
    return shards.reduced(loss, checked.count(loss) if reduction == "mean" else None)


def read_target(
    task: Task | None,
    input: Tensor,
    layout: Layout,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    costs: Tensor | None,
) -> tuple[Layout, Target]:
    """Check the arguments against the shape of `input`, and lay them out for a kernel."""
    if weight is not None and weight.shape != (input.shape[layout.axis],):
        raise ValueError(
            f"weight must have shape ({input.shape[layout.axis]},), got {tuple(weight.shape)}"
        )
    ignored: int | None = ignore_index
    if not isinstance(task, SingleLabelTask) and isinstance(task, Task):
        if weight is not None or label_smoothing:
            raise ValueError(f"weight and label_smoothing need one class in each row, not {task}")
        if ignore_index in (0, 1):
            raise ValueError(f"ignore_index={ignore_index} is an ordinary label for {task}")
        layout = layout._replace(has_inner_axis=layout.has_inner_axis and target.ndim == input.ndim)
        labels = _label_rows(target, input, layout)
        ignored = ignore_index if target.ndim <= input.ndim else None
    elif target.shape == layout.batch and not target.is_floating_point():
        labels = join_axes(target if target.dtype is torch.int64 else target.long(), target.ndim)
    elif target.shape == input.shape and target.is_floating_point():
        if ignore_index >= 0:
            raise ValueError(f"ignore_index={ignore_index} needs class indices, not probabilities")
        labels = layout.to_kernel(target)
    else:
        raise ValueError(
            f"target must be integer class indices of shape {layout.batch}, or floating-point "
            f"probabilities of shape {tuple(input.shape)}, got {target.dtype} of shape "
            f"{tuple(target.shape)}. The classes are taken to be on axis dim={layout.axis}."
        )
    costs = layout.costs_to_kernel(costs, input)
    return layout, Target(labels, costs, ignored, label_smoothing, weight, True)


def check_options(reduction: str, label_smoothing: float) -> None:
    """Raise ValueError for a bad `reduction` or `label_smoothing`."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {label_smoothing}")


def _label_rows(target: Tensor, input: Tensor, layout: Layout) -> Tensor:
    """Lay out the labels of a task that has a row of them, or anything else, for each row."""
    shape, axis, is_along_axis = target.shape, layout.axis, target.ndim == input.ndim
    batch = (*shape[:axis], *shape[axis + 1 :]) if is_along_axis else shape[: len(layout.batch)]
    if batch != layout.batch:
        raise ValueError(
            f"target of shape {tuple(shape)} does not fit input of shape {tuple(input.shape)}"
        )
    return layout.to_kernel(target) if is_along_axis else join_axes(target, len(batch))
