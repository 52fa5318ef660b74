"""The loss for JAX, in optax's conventions."""

import math

import jax
import jax.numpy as jnp

from convfy._arrays import fill_rows
from convfy._arrays.jax import JAX
from convfy._arrays.scores import read_scores
from convfy._arrays.types import ArrayLike, SameArray
from convfy._problem import ScoreScale
from convfy.entropies import Entropy
from convfy.loss import ConvFY
from convfy.tasks import Task

__all__ = ["conv_fy_loss"]


def conv_fy_loss(
    scores: ArrayLike,
    labels: ArrayLike,
    task: Task | None = None,
    *,
    strength: jax.typing.ArrayLike = 1.0,
    entropy: str | Entropy = "shannon",
    score_scale: ScoreScale = 1.0,
    axis: int | tuple[int, ...] = -1,
    where: jax.typing.ArrayLike | None = None,
    costs: SameArray = None,
) -> jax.Array:
    """Return the loss of each row, in place of either of optax's softmax cross-entropies.

    It can be differentiated to any order. Get decisions and probabilities from a
    `convfy.ConvFY` with the same settings, whose methods take JAX arrays too.

    Args:
        scores: the model's outputs, with the classes on `axis`.
        labels: class indices, shaped like the scores without `axis`, or probabilities shaped like
            the scores. An index out of range raises, or gives NaN under `jit`. Other tasks take
            their own labels, along `axis`.
        task: the discrete loss; `ZeroOne()` by default.
        strength: how far the task shapes the loss. It can be traced, so that a schedule compiles
            once. A negative one then gives NaN, and a derivative in it raises.
        entropy: "shannon", "squared", "tsallis" or an `Entropy`.
        score_scale: what the scores are multiplied by: a number or "auto", as for `ConvFY`.
        axis: the axis of the classes. Several axes are flattened into one.
        where: a mask of the rows to include, or, with as many axes as the scores, of the classes
            that exist. A row that is left out has loss 0 and gradient 0, whatever it holds.
        costs: a cost matrix for each row, as [..., true class, decision].

    >>> float(conv_fy_loss(jnp.zeros(3), jnp.array(0)).round(4))  # doctest: +ELLIPSIS
    1.765...
    """
    loss = ConvFY(task, strength, entropy, score_scale=score_scale)
    scores, labels = read_scores(jnp.asarray(scores)), jnp.asarray(labels)
    axes = (axis,) if isinstance(axis, int) else tuple(axis)
    shape, by_score = scores.shape, labels.shape == scores.shape
    # A label that is a row of its own, such as a label set, lies along the same axis.
    labels = _classes_last(labels, axes) if labels.ndim == scores.ndim else labels
    scores = _classes_last(scores, axes)
    if where is None:
        return _row_losses(loss, scores, labels, costs)

    where = jnp.asarray(where, bool)
    where = where if where.ndim == len(shape) else jnp.expand_dims(where, axes)
    present = _classes_last(jnp.broadcast_to(where, shape), axes)
    left_out = ~present.any(axis=-1)
    scores = fill_rows(left_out, 0, jnp.where(present, scores, -jnp.inf))
    if by_score:
        labels = jnp.where(present, labels, 0)
    elif labels.shape[: left_out.ndim] == left_out.shape:
        labels = fill_rows(left_out, 0, labels)
    if costs is not None and jnp.shape(costs)[: left_out.ndim] == left_out.shape:
        costs = fill_rows(left_out, 0, jnp.asarray(costs))
    return jnp.where(left_out, 0, _row_losses(loss, scores, labels, costs))


def _classes_last(array: SameArray, axes: tuple[int, ...]) -> SameArray:
    array = jnp.moveaxis(array, axes, range(-len(axes), 0))
    return array.reshape(*array.shape[: -len(axes)], math.prod(array.shape[-len(axes) :]))


def _row_losses(loss: ConvFY, scores: SameArray, labels: SameArray, costs: SameArray) -> jax.Array:
    def losses(scores: SameArray, labels: SameArray, costs: SameArray) -> SameArray:
        return loss._batch(scores, costs).losses(labels, with_grad=False, mixes_classes=True)[0]

    return jnp.asarray(JAX.sharded_call(losses, scores, labels, costs))
