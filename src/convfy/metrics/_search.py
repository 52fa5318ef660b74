"""Finding the gains G whose decisions, argmax(p @ G), maximise a function of the confusion matrix.

The search first takes the best of a few candidates, which cannot overfit much. Dividing by the
mean probability to a power runs from argmax to dividing by the prior, and beyond. Frank-Wolfe steps
on the metric's gradient give the matrix that would be best if the probabilities were right. It then
moves single boundaries, but only if cross-validation shows that this gains.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from convfy._labels.folds import deal_folds
from convfy.metrics._held_out import HeldOut

_STRETCHES = 1, 1.2, 1.4, 1.7, 2, 2.5, 3, 4
_POWERS = *np.arange(0, 1, 0.125), 1, 1.25, 1.5, 2, 3
# The held-out rows cannot show that a class is rarer than this.
_LEAST_ROWS = 0.5
# With more classes than these, a step takes too long, and the boundaries too many rows.
_MAX_CLASSES_FOR_STEPS, _MAX_CLASSES_FOR_MOVES = 128, 32
_FRANK_WOLFE_STEPS = 16
# Each sweep over the boundaries tries this many cuts on either side of each.
_MAX_SWEEPS, _CUTS = 6, 24
# These judge whether the moved boundaries gain.
_FOLDS, _RESAMPLES = 3, 20
# With this many rows, a class's labels count as much as the model's own probabilities for it.
_HALF_TRUSTED_ROWS = 10
# Classes with fewer rows than this are judged together.
_POOLED_ROWS = 5


class Objective(NamedTuple):
    """A metric to maximise."""

    function: Callable[[np.ndarray], float]
    gradient: Callable[[np.ndarray], np.ndarray]
    is_ordered: bool
    is_smooth: bool
    """Whether it is known to have no steps, so that expected counts can stand in for real ones."""

    def __call__(self, confusion: np.ndarray) -> float:
        value = self.function(confusion / confusion.sum())
        return -np.inf if np.isnan(value) else float(value)

    def of(self, rows: HeldOut, decisions: np.ndarray, weights: np.ndarray) -> float:
        return self(confusion_of(rows.labels, decisions, (rows.size, rows.size), weights))


def confusion_of(
    labels: np.ndarray,
    decisions: np.ndarray,
    shape: tuple[int, int],
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Return the weight of each pair of a class index and a decision index."""
    return np.bincount(labels * shape[1] + decisions, weights, shape[0] * shape[1]).reshape(shape)


def soft_labels(rows: HeldOut) -> np.ndarray:
    """Blend each class's labels with its probabilities, the more so the fewer rows it has."""
    is_true, probabilities = rows.indicators, rows.probabilities
    counts = is_true.sum(axis=0)
    trust = counts / (counts + _HALF_TRUSTED_ROWS)
    return np.asarray(probabilities + trust * (is_true - probabilities))


def best_costs(rows: HeldOut, objective: Objective) -> np.ndarray:
    """Return costs[class, decision], with a 0 in each row and otherwise a mean of about 1."""
    rows.check_classes()
    value, gains = max(_candidates(rows, objective), key=lambda candidate: candidate[0])
    # Near a step, a threshold that is right for some rows fails on others, so folds tell nothing.
    has_step = value == -np.inf or (rows.size == 2 and not objective.is_smooth)
    # The labels alone would never have a class decided that has no rows.
    may_move = len(np.unique(rows.labels)) == rows.size or not objective.is_smooth
    may_move &= rows.size <= _MAX_CLASSES_FOR_MOVES
    if may_move and (has_step or _moves_gain(rows, objective, gains)):
        value, gains = _with_moves(rows, objective, gains)
    if value == -np.inf:
        raise ValueError("the metric is not a finite number for any decisions that were tried")
    costs = gains.max(axis=1, keepdims=True) - gains
    return np.asarray(costs / costs[costs > 0].mean())


def _candidates(rows: HeldOut, objective: Objective) -> Iterator[tuple[float, np.ndarray]]:
    """Yield values and gains, starting with argmax. Of equal values the first is taken."""
    probabilities, places = rows.probabilities, np.arange(len(rows))
    shares = soft_labels(rows) if objective.is_smooth else rows.indicators
    shares = shares * (rows.weights / rows.weights.sum())[:, None]

    def confusion_for(expected_gains: np.ndarray) -> np.ndarray:
        cells = expected_gains.argmax(axis=1), places
        return np.asarray(sparse.csr_array((np.ones(len(rows)), cells), shares.T.shape) @ shares).T

    counts = len(rows) * np.average(probabilities, axis=0, weights=rows.weights)
    is_symmetric = objective.is_smooth and not objective.is_ordered
    pool = np.flatnonzero((counts < _POOLED_ROWS) & is_symmetric)
    prior = np.maximum(counts, _LEAST_ROWS)
    for power in _POWERS:
        factors = (prior.min() / prior) ** power
        yield objective(_pooled(confusion_for(probabilities * factors), pool)), np.diag(factors)
    if rows.size > _MAX_CLASSES_FOR_STEPS:
        return
    # Ordered classes: round the expected class, after stretching it about its mean.
    levels = np.arange(rows.size)
    centred = levels - np.average(levels, weights=counts)
    middle = np.average(rows.labels, weights=rows.weights)
    for stretch in _STRETCHES if objective.is_ordered else ():
        gains = -((middle + stretch * centred[:, None] - levels) ** 2)
        yield objective(confusion_for(probabilities @ gains)), gains
    # Decisions drawn from the probabilities leave no cell empty, where a slope may not exist.
    gains, drawn = np.eye(rows.size), shares.T @ probabilities
    for step in range(_FRANK_WOLFE_STEPS):
        confusion = confusion_for(probabilities @ gains)
        if np.count_nonzero(confusion.sum(axis=0)) > 1:  # one decision for all rows is no task
            yield objective(_pooled(confusion, pool)), gains
        smoothed = confusion + drawn / (step + 1) ** 2
        slopes = np.nan_to_num(objective.gradient(smoothed / smoothed.sum()), posinf=0, neginf=0)
        gains = gains + (slopes - gains) * 2 / (step + 2)


def _pooled(confusion: np.ndarray, pool: np.ndarray) -> np.ndarray:
    """Let the classes `pool` share their hits and mistakes equally.

    A class with a row or two gains from any guess at all, which does not carry over to new rows.
    The rare classes together show what a guess is worth.
    """
    if len(pool) < 2:
        return confusion
    hits, pooled = confusion.diagonal().copy(), confusion - np.diag(confusion.diagonal())
    hits[pool], pooled[pool] = hits[pool].mean(), pooled[pool].mean(axis=0)
    pooled[:, pool] = pooled[:, pool].mean(axis=1, keepdims=True)
    # The means have put mistakes on the diagonal. They go to a neighbour in the pool.
    pooled[pool, np.roll(pool, 1)] += pooled[pool, pool]
    np.fill_diagonal(pooled, hits)
    return np.asarray(pooled)


def _moves_gain(rows: HeldOut, objective: Objective, gains: np.ndarray) -> bool:
    """Tell whether moved boundaries gain over a standard error on rows that they did not see."""
    rng = np.random.default_rng(0)
    folds = deal_folds(rows.labels, rng.permutation(len(rows)), _FOLDS)
    before = (rows.probabilities @ gains).argmax(axis=1)
    after = before.copy()
    for is_held_out in folds == np.arange(_FOLDS)[:, None]:
        _, moved = _with_moves(rows[~is_held_out], objective, gains)
        after[is_held_out] = (rows.probabilities[is_held_out] @ moved).argmax(axis=1)

    def gain(weights: np.ndarray) -> float:
        return objective.of(rows, after, weights) - objective.of(rows, before, weights)

    # The Bayesian bootstrap gives the standard error.
    draws = [gain(rows.weights * rng.exponential(size=len(rows))) for _ in range(_RESAMPLES)]
    return bool(gain(rows.weights) > np.std(draws))


def _with_moves(rows: HeldOut, objective: Objective, gains: np.ndarray) -> tuple[float, np.ndarray]:
    """Run coordinate ascent on the gain of each class, or on the cuts between ordered ones."""
    best = objective.of(rows, (rows.probabilities @ gains).argmax(axis=1), rows.weights)
    places = np.arange(rows.size)
    counts = np.bincount(rows.labels, minlength=rows.size)
    is_free = (counts >= 2 * _HALF_TRUSTED_ROWS) | (not objective.is_smooth)
    for _ in range(_MAX_SWEEPS):
        start = best
        for place in places[is_free & ((places > 0) | (not objective.is_ordered))]:
            classes = (places == place) | objective.is_ordered
            group = places >= place if objective.is_ordered else places == place
            value, step = _line_search(rows, objective, gains, classes, group)
            if value > best + 1e-12:
                best, gains = value, gains + step * np.outer(classes, group)
        if best == start:
            break
    return best, gains


def _line_search(
    rows: HeldOut, objective: Objective, gains: np.ndarray, classes: np.ndarray, group: np.ndarray
) -> tuple[float, float]:
    """Return the best value, and what to add for it to the gains of a group of decisions."""
    expected, places = rows.probabilities @ gains, np.arange(len(rows))
    inside, outside = (np.flatnonzero(it)[expected[:, it].argmax(axis=1)] for it in (group, ~group))
    leads = expected[places, outside] - expected[places, inside]
    # Each row enters the group at a step of its own.
    entries = np.nan_to_num(
        leads / (rows.probabilities @ classes), nan=np.inf, posinf=np.inf, neginf=-np.inf
    )
    ranked = np.sort(entries[np.isfinite(entries)])
    steps = (ranked[:-1] + ranked[1:])[np.diff(ranked) > 1e-12 * np.abs(ranked[1:])] / 2
    if not len(steps):
        return -np.inf, 0.0
    # The steps that are tried lie densest near 0, so later sweeps close in on the best one.
    offsets = np.geomspace(1, len(steps), _CUTS).astype(int)
    tried = np.searchsorted(steps, 0) + np.r_[-offsets, offsets - 1]
    steps = steps[np.unique(tried.clip(0, len(steps) - 1))]
    cells = np.searchsorted(steps, entries) * rows.size + rows.labels
    shape = (len(steps) + 1) * rows.size, rows.size
    entered, left = (
        confusion_of(cells, it, shape, rows.weights).reshape(-1, rows.size, rows.size)
        for it in (inside, outside)
    )
    confusions = entered.cumsum(axis=0)[:-1] + left[::-1].cumsum(axis=0)[-2::-1]
    values = [objective(confusion) for confusion in confusions]
    return max(values), float(steps[np.argmax(values)])
