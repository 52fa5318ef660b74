"""`conv_fy_loss`: cross-entropy's shapes, weights, smoothing and reductions."""

import math

import torch
from torch import Tensor

from convfy.entropies import Entropy
from convfy.targets import smoothing_target, weighted_class_losses
from convfy.tasks import Task
from convfy.torch.autograd import Settings, class_entropies, row_values
from convfy.torch.passes import working_dtype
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
) -> Tensor:
    """Compute the loss of `ConvFYLoss`, in place of `torch.nn.functional.cross_entropy`.

    >>> conv_fy_loss(torch.zeros(2, 3), torch.tensor([0, -100]))
    tensor(1.7653)
    """
    if weight is None and label_smoothing == 0 and reduction in ("mean", "sum") and dim in (1, -1):
        plain = task, strength, entropy, kernel
        reduced = reduced_loss(plain, input, target, ignore_index, reduction == "mean")
        if reduced is not None:
            return reduced
    check_options(reduction, label_smoothing)
    settings = Settings(task, strength, entropy, kernel)
    scores = classes_last(input, dim)
    batch, size = scores.shape[:-1], scores.shape[-1]
    rows = scores if scores.ndim == 2 else scores.reshape(math.prod(batch), size)
    if weight is not None:
        if weight.shape != (size,):
            raise ValueError(f"weight must have shape ({size},), got {tuple(weight.shape)}")
        weight = weight.to(working_dtype(rows))

    if target.shape == input.shape and target.is_floating_point():
        if ignore_index >= 0:
            raise ValueError(f"ignore_index={ignore_index} needs class indices, not probabilities")
        shares = classes_last(target, dim).reshape(rows.shape)
        losses = _for_probabilities(settings, rows, shares, weight, label_smoothing)
        count: Tensor | int = max(rows.shape[0], 1)
    elif target.shape == batch and not target.is_floating_point():
        labels = target if target.ndim == 1 else target.reshape(rows.shape[0])
        labels = labels if labels.dtype == torch.int64 else labels.long()
        losses, counts = _for_indices(settings, rows, labels, weight, ignore_index, label_smoothing)
        if reduction == "mean":
            count = counts.sum()
            count = count + (count == 0)
    else:
        raise ValueError(
            f"target must be integer class indices of shape {tuple(batch)}, or floating-point "
            f"probabilities of shape {tuple(input.shape)}, got {target.dtype} of shape "
            f"{tuple(target.shape)}. The classes are taken to be on axis dim={dim}."
        )
    if reduction == "none":
        return losses.reshape(batch)
    return losses.sum() if reduction == "sum" else losses.sum() / count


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


def _for_indices(
    settings: Settings,
    rows: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
) -> tuple[Tensor, Tensor]:
    """Return each row's loss, and what the row counts for in the mean."""
    kept = labels != ignore_index
    counts = kept
    if weight is not None:
        counts = torch.where(kept, weight[labels.clamp(0, weight.shape[0] - 1)], 0)
    if smoothing > 0:
        rows = torch.where(kept[:, None], rows.to(working_dtype(rows)), 0)
    losses = row_values(settings, rows, labels, ignore_index)
    losses = losses if weight is None else losses * counts
    if smoothing == 0:
        return losses, counts
    spread_out = torch.where(kept, _for_probabilities(settings, rows, None, weight, 1.0), 0)
    return spread_out if smoothing == 1 else (
        1 - smoothing
    ) * losses + smoothing * spread_out, counts


def _for_probabilities(
    settings: Settings, rows: Tensor, shares: Tensor | None, weight: Tensor | None, smoothing: float
) -> Tensor:
    # Converted first, so that the parts of the gradient are summed before they are rounded.
    rows = rows.to(working_dtype(rows))
    conjugate = row_values(settings, rows, None, -1)
    if shares is None:
        shares = smoothing_target(rows)
    elif smoothing:
        shares = (1 - smoothing) * shares.to(rows.dtype) + smoothing * smoothing_target(rows)
    shares = shares.to(rows.dtype) if weight is None else shares * weight
    return weighted_class_losses(
        rows, conjugate, class_entropies(settings, rows), shares.to(rows.dtype)
    )
