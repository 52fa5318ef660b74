"""The label step as array code: from a row's conjugate and mean to its loss and gradient.

    loss     = total * conjugate + constant - <scores, shares>
    gradient = total * mean - shares

For an encoded label q, `shares` is q, `total` is 1, and `constant` is the convolved entropy of q.
Weights, smoothing and probability targets mix the losses of single classes: `shares` is then each
class's part in the mix, `total` their sum, and `constant` the same mix of the classes' entropies.
"""

from collections.abc import Callable

from convfy._arrays import (
    at_most,
    backend_of,
    cast,
    dot,
    dot_with_scores,
    fill_rows,
    namespace,
    one_hot,
    pick,
)
from convfy._arrays.scores import is_masked
from convfy._arrays.types import Array
from convfy._checks import raise_if_any
from convfy._kernels.target import Reduction, Target
from convfy._problem import Problem
from convfy.domains import Cube
from convfy.tasks._row_costs import RowCosts, read_row_costs
from convfy.tasks._single_label import SingleLabelTask, read_indices


def label_step(
    problem: Problem,
    solve: Callable[[Array, RowCosts | None], tuple[Array, Array]],
    scores: Array,
    target: Target,
    reduction: Reduction,
    with_grad: bool,
) -> tuple[Array, Array | None]:
    """Return the loss of (rows, size) scores, and the gradient of its sum or None.

    `solve(scores, costs)` gives the conjugate and the mean.
    """
    xp = namespace(scores)
    ignored = None if target.ignore_index is None else target.is_ignored()
    if ignored is not None and problem.domain == Cube() and target.labels.shape == scores.shape:
        missing = target.labels == target.ignore_index
        scores = xp.where(missing, -xp.inf, scores)
        target = target._replace(labels=xp.where(missing, 0, target.labels))
    if ignored is not None:
        # Whatever an ignored row holds must reach neither a check nor a derivative.
        scores, labels = fill_rows(ignored, 0.0, scores), fill_rows(ignored, 0, target.labels)
        cleared = None if target.costs is None else fill_rows(ignored, 0, target.costs)
        target = target._replace(labels=labels, costs=cleared)
    costs = None if target.costs is None else read_row_costs(target.costs)
    problem = problem.for_rows(None if costs is None else costs.table)
    values, grads, counts = _unreduced(problem, scores, *solve(scores, costs), target, with_grad)

    weights = None if costs is None else cast(costs.spread, values.dtype)
    if ignored is not None:
        counts, values = (xp.where(ignored, 0.0, it) for it in (counts, values))
        grads = None if grads is None else fill_rows(ignored, 0.0, grads)
    if reduction == "mean":
        count = xp.sum(counts)
        weights = (1.0 if weights is None else weights) / xp.where(count == 0, 1.0, count)
    if weights is not None:
        values = values * weights
        grads = None if grads is None else grads * weights[..., None]
    return values if reduction == "none" else xp.sum(values), grads


def soft_label_loss(problem: Problem, scores: Array, conjugate: Array, encoded: Array) -> Array:
    """Return each row's loss for a checked point of the domain."""
    values = conjugate - dot_with_scores(_centred(problem, scores), encoded)
    return _clipped_at_zero(values + problem.convolved_entropy(encoded, scores))


def _centred(problem: Problem, scores: Array) -> Array:
    return scores - problem.domain.origin(backend_of(scores).detach(scores))


def _unreduced(
    problem: Problem, scores: Array, conjugate: Array, mean: Array, target: Target, with_grad: bool
) -> tuple[Array, Array | None, Array]:
    """Return each row's loss, its gradient or None, and what the row counts for in a mean."""
    xp, labels, centred = namespace(scores), target.labels, _centred(problem, scores)
    counts = xp.ones_like(conjugate)
    is_class_task = isinstance(problem.task, SingleLabelTask)
    if is_class_task and labels.ndim == 1:
        classes, bad = read_indices("labels", labels, problem.size)
        if target.class_weight is not None:
            counts = cast(target.class_weight, counts.dtype)[classes]
        if not target.smoothing:
            # A product, so that the gradient of a bad label's row is NaN too.
            weights = xp.where(bad, xp.nan, counts)
            entropies = xp.broadcast_to(problem.class_entropies(centred), centred.shape)
            constant = cast(pick(entropies, classes), centred.dtype)
            values = weights * _clipped_at_zero(conjugate - pick(centred, classes) + constant)
            if not with_grad:
                return values, None, counts
            shares = cast(one_hot(classes, problem.size), mean.dtype)
            return values, weights[:, None] * (mean - shares), counts
        shares = fill_rows(bad, xp.nan, cast(one_hot(classes, problem.size), mean.dtype))
    elif is_class_task and target.mixes_classes:
        shares = cast(labels, mean.dtype)
        raise_if_any(shares < 0, "labels", shares, "probabilities must not be negative")
        shares = xp.where(shares < 0, xp.nan, shares)
    else:
        shares = problem.task._read_labels(labels, scores)
        values = soft_label_loss(problem, scores, conjugate, shares)
        return values, mean - shares if with_grad else None, counts

    shares = _smoothed_and_weighted(shares, centred, target)
    total = xp.sum(shares, axis=-1)
    constant = dot(shares, cast(problem.class_entropies(centred), shares.dtype))
    values = total * conjugate + (constant - dot_with_scores(centred, shares))
    return values, total[:, None] * mean - shares if with_grad else None, counts


def _smoothed_and_weighted(shares: Array, centred: Array, target: Target) -> Array:
    if target.smoothing:
        present = cast(~is_masked(centred), shares.dtype)
        equal = present / namespace(shares).sum(present, axis=-1, keepdims=True)
        shares = (1 - target.smoothing) * shares + target.smoothing * equal
    if target.class_weight is None:
        return shares
    return shares * cast(target.class_weight, shares.dtype)


def _clipped_at_zero(values: Array) -> Array:
    """Raise a loss that rounding left just under 0, without flattening its derivatives."""
    return values - backend_of(values).detach(at_most(values, 0.0))
