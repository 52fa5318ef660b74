"""The loss for JAX, in optax's conventions."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from convfy.entropies import Entropy
from convfy.loss import ConvFY, as_rows, from_rows, read_scores
from convfy.targets import weighted_class_losses
from convfy.tasks import SingleLabelTask, Task

__all__ = ["conv_fy_loss"]


def conv_fy_loss(
    scores: jax.typing.ArrayLike,
    labels: jax.typing.ArrayLike,
    task: Task | None = None,
    *,
    strength: float = 1.0,
    entropy: str | Entropy = "shannon",
    axis: int | tuple[int, ...] = -1,
    where: jax.typing.ArrayLike | None = None,
) -> jax.Array:
    """Return the loss of each row, in place of either of optax's softmax cross-entropies.

    It is pure JAX, and can be differentiated to any order. Get decisions and probabilities from
    `convfy.ConvFY(task, strength, entropy)`, whose methods take JAX arrays too.

    Args:
        scores: the model's outputs, with the classes on `axis`.
        labels: class indices, shaped like the scores without `axis`, or probabilities shaped like
            the scores. An index out of range raises, or gives NaN under `jit`.
        task: the discrete loss; `ZeroOne()` by default.
        strength: how far the task shapes the loss. It must be static under `jit`.
        entropy: "shannon", "squared" or an `Entropy`.
        axis: the axis of the classes. Several axes are flattened into one.
        where: a mask of the rows to include, or, with as many axes as the scores, of the classes
            that exist. A row that is left out has loss 0 and gradient 0, whatever it holds.

    >>> float(conv_fy_loss(jnp.zeros(3), jnp.array(0)).round(4))  # doctest: +ELLIPSIS
    1.765...
    """
    loss = ConvFY(task, strength, entropy)
    scores, labels = read_scores(jnp.asarray(scores)), jnp.asarray(labels)
    axes = (axis,) if isinstance(axis, int) else tuple(axis)
    shape, by_class = scores.shape, labels.shape == scores.shape
    scores = _classes_last(scores, axes)
    labels = _classes_last(labels, axes) if by_class else labels
    if where is None:
        return _row_losses(loss, scores, labels)

    where = jnp.asarray(where, bool)
    where = where if where.ndim == len(shape) else jnp.expand_dims(where, axes)
    present = _classes_last(jnp.broadcast_to(where, shape), axes)
    included = present.any(axis=-1)
    scores = jnp.where(included[..., None], jnp.where(present, scores, -jnp.inf), 0)
    if by_class:
        labels = jnp.where(present, labels, 0)
    elif labels.shape[: included.ndim] == included.shape:
        labels = jnp.where(included[(..., *[None] * (labels.ndim - included.ndim))], labels, 0)
    return jnp.where(included, _row_losses(loss, scores, labels), 0)


def _classes_last(array: Any, axes: tuple[int, ...]) -> Any:
    array = jnp.moveaxis(array, axes, range(-len(axes), 0))
    return array.reshape(*array.shape[: -len(axes)], math.prod(array.shape[-len(axes) :]))


def _row_losses(loss: ConvFY, scores: Any, labels: Any) -> jax.Array:
    if not (isinstance(loss.task, SingleLabelTask) and labels.shape == scores.shape):
        return jnp.asarray(loss(scores, labels))
    rows, solver = as_rows(scores), loss.solver(scores)
    weights, entropies = as_rows(labels).astype(rows.dtype), solver.problem.class_entropies
    losses = weighted_class_losses(rows, solver.optimum(rows)[0], jnp.asarray(entropies), weights)
    return jnp.asarray(from_rows(losses, scores))
