"""`conv_fy_loss`: cross-entropy's shapes, weights, smoothing and reductions."""

import math

import torch
from torch import Tensor

from convfy.entropies import Entropy
from convfy.errors import finite_number
from convfy.targets import read_class_weights, smoothing_target
from convfy.tasks import SingleLabelTask, Task
from convfy.torch.autograd import Settings, class_losses, row_values
from convfy.torch.passes import Target, working_dtype
from convfy.torch.shortcut import reduced_loss


def conv_fy_loss(
    input: Tensor,
    target: Tensor,
    task: Task | None = None,
    *,
    strength: float = 1.0,
    entropy: str | Entropy = "shannon",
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
    if not isinstance(strength, float | int):
        strength = finite_number("strength", strength)
    is_plain = weight is None and costs is None and 0 <= label_smoothing <= 1 and dim in (1, -1)
    if is_plain and reduction in ("mean", "sum"):
        options = task, strength, entropy, kernel
        reduced = reduced_loss(
            options, input, target, ignore_index, reduction == "mean", label_smoothing
        )
        if reduced is not None:
            return reduced
    check_options(reduction, label_smoothing)
    settings = Settings(task, strength, entropy, kernel)
    scores = classes_last(input, dim)
    batch, size = scores.shape[:-1], scores.shape[-1]
    rows = scores if scores.ndim == 2 else scores.reshape(math.prod(batch), size)
    if costs is not None:
        if costs.shape[:-1] != scores.shape:
            raise ValueError(
                f"costs must have shape {(*scores.shape, costs.shape[-1])}, as "
                f"[..., true class, decision], got {tuple(costs.shape)}"
            )
        costs = costs.reshape(*rows.shape, costs.shape[-1])
    if weight is not None:
        if weight.shape != (size,):
            raise ValueError(f"weight must have shape ({size},), got {tuple(weight.shape)}")
        weight = weight.to(working_dtype(rows))

    counts = None
    if isinstance(task, Task) and not isinstance(task, SingleLabelTask):
        if weight is not None or label_smoothing or ignore_index != -100:
            raise ValueError(
                f"weight, label_smoothing and ignore_index need one class in each row, not {task}"
            )
        labels = target.movedim(class_axis(input, dim), -1) if target.ndim == input.ndim else target
        if labels.shape[: len(batch)] != batch:
            raise ValueError(
                f"target of shape {tuple(target.shape)} does not fit input of shape "
                f"{tuple(input.shape)}"
            )
        labels = labels.reshape((rows.shape[0], *labels.shape[len(batch) :]))
        losses = row_values(settings, rows, Target(labels, None, costs))
    elif target.shape == input.shape and target.is_floating_point():
        if ignore_index >= 0:
            raise ValueError(f"ignore_index={ignore_index} needs class indices, not probabilities")
        shares = Target(classes_last(target, dim).reshape(rows.shape), ignore_index, costs)
        losses, counts = _for_probabilities(settings, rows, shares, weight, label_smoothing)
    elif target.shape == batch and not target.is_floating_point():
        indices = Target(target.reshape(rows.shape[0]).long(), ignore_index, costs)
        losses, counts = _for_indices(settings, rows, indices, weight, label_smoothing)
    else:
        raise ValueError(
            f"target must be integer class indices of shape {tuple(batch)}, or floating-point "
            f"probabilities of shape {tuple(input.shape)}, got {target.dtype} of shape "
            f"{tuple(target.shape)}. The classes are taken to be on axis dim={dim}."
        )
    if reduction == "none":
        return losses.reshape(batch)
    if reduction == "sum":
        return losses.sum()
    if counts is None:
        return losses.sum() / max(rows.shape[0], 1)
    count = counts.sum()
    return losses.sum() / (count + (count == 0))


def check_options(reduction: str, label_smoothing: float) -> None:
    """Raise ValueError for a bad `reduction` or `label_smoothing`."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {label_smoothing}")


def class_axis(input: Tensor, dim: int) -> int:
    """Return the axis of the classes, counted from the front."""
    if not isinstance(input, Tensor) or not input.is_floating_point():
        found = input.dtype if isinstance(input, Tensor) else type(input)
        raise TypeError(f"input must be a floating-point tensor, got {found}")
    axis = 0 if input.ndim == dim == 1 else dim
    if not -input.ndim <= axis < input.ndim:
        raise ValueError(f"dim={dim} is no axis of an input of shape {tuple(input.shape)}")
    return axis % input.ndim


def classes_last(input: Tensor, dim: int) -> Tensor:
    """Move the classes to the last axis."""
    axis = class_axis(input, dim)
    return input if axis == input.ndim - 1 else input.movedim(axis, -1)


def _for_probabilities(
    settings: Settings, rows: Tensor, target: Target, weight: Tensor | None, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Return each row's loss, and whether it counts. One that is all `ignore_index` does not."""
    shares, ignore_index, costs = target
    assert shares is not None
    assert ignore_index is not None
    kept = torch.ne(shares, ignore_index).any(1)
    # Converted first, so that the parts of the gradient are summed before they are rounded.
    rows = torch.where(kept[:, None], rows.to(working_dtype(rows)), 0)
    shares = read_class_weights("target", torch.where(kept[:, None], shares.to(rows.dtype), 0))
    costs = None if costs is None else torch.where(kept[:, None, None], costs, 0)
    if smoothing:
        shares = (1 - smoothing) * shares + smoothing * smoothing_target(rows)
    losses = class_losses(settings, rows, shares if weight is None else shares * weight, costs)
    return torch.where(kept, losses, 0), kept


def _for_indices(
    settings: Settings, rows: Tensor, target: Target, weight: Tensor | None, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Return each row's loss, and what the row counts for in the mean."""
    labels, ignore_index, costs = target
    assert labels is not None
    assert ignore_index is not None
    counts = kept = labels != ignore_index
    if weight is not None:
        counts = torch.where(kept, weight[labels.clamp(0, weight.shape[0] - 1)], 0)
    if smoothing > 0:
        rows = torch.where(kept[:, None], rows.to(working_dtype(rows)), 0)
    losses = row_values(settings, rows, target)
    losses = losses if weight is None else losses * counts
    if smoothing == 0:
        return losses, counts
    shares = smoothing_target(rows) if weight is None else smoothing_target(rows) * weight
    costs = None if costs is None else torch.where(kept[:, None, None], costs, 0)
    spread_out = torch.where(kept, class_losses(settings, rows, shares, costs), 0)
    # A masked label has an infinite loss, which must not meet a share of 0.
    return smoothing * spread_out + ((1 - smoothing) * losses if smoothing < 1 else 0), counts
