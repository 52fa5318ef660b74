"""Finding the cost matrix whose Bayes decisions maximise a function of the confusion matrix.

Frank-Wolfe steps, which average the metric's gradients, give the matrix that would be best if the
probabilities were right. Coordinate ascent on its boundaries then corrects for wrong ones, wherever
the labels show a significant gain.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from convfy.metrics._held_out import HeldOut
from convfy.tasks._dominance import undominated

_MAX_SWEEPS = 6
# Large problems get the least steps. A metric with kinks, such as the worst recall, needs more.
_MIN_STEPS, _MAX_STEPS, _SCORES_IN_ALL_STEPS = 16, 100, 10**7
# Up to this many classes the metric itself is cheap enough to try at many cuts.
_FEW_CLASSES, _CUTS = 12, 64
# A class with fewer rows is made up to this many from the model's own probabilities.
_ENOUGH_ROWS = 30
# A boundary moves for a gain of this many standard errors, or for one of this size in any case.
_STANDARD_ERRORS, _MAX_MARGIN = 2.0, 0.003
_DIGITS = 6


def best_costs(
    rows: HeldOut,
    value: Callable[[np.ndarray], float],
    gradient: Callable[[np.ndarray], np.ndarray],
    is_ordered: bool,
) -> np.ndarray:
    """Return costs[class, decision], with a 0 in each row and otherwise a mean of about 1."""
    search = _Search(rows, value, gradient)
    search.follow_the_gradient()
    for _ in range(_MAX_SWEEPS):
        moves = [search.move_boundary(*direction) for direction in search.directions(is_ordered)]
        if not any(moves):
            break
    return _readable(search.gains, search.is_seen)


class _Move(NamedTuple):
    score: float
    """The metric after the move, minus a significance margin."""
    step: float
    rows: np.ndarray
    rivals: np.ndarray
    """The decisions to which those rows switch."""
    confusion: np.ndarray


class _Search:
    """The best `gains[class, decision]` so far, and what follows from them for each row."""

    def __init__(
        self,
        rows: HeldOut,
        value: Callable[[np.ndarray], float],
        gradient: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self.probabilities, self._value, self._gradient = rows.probabilities, value, gradient
        self.size = rows.probabilities.shape[1]
        counts = np.bincount(rows.labels, minlength=self.size)
        self.is_seen, self.shares = counts > 0, _smoothed_labels(rows, counts)
        if self.is_seen.sum() < 2:
            raise ValueError("labels needs at least 2 classes, but has only one")

    def value(self, confusion: np.ndarray) -> float:
        return float(np.nan_to_num(self._value(confusion), nan=-np.inf, neginf=-np.inf))

    def gradient(self, confusion: np.ndarray) -> np.ndarray:
        return np.asarray(np.nan_to_num(self._gradient(confusion), posinf=0, neginf=0))

    def expected(self, gains: np.ndarray) -> np.ndarray:
        """Return each row's gain from each decision. A class without rows is never decided."""
        expected: np.ndarray = self.probabilities @ gains
        expected[:, ~self.is_seen] = -np.inf
        return expected

    def count(self, shares: sparse.csr_array, decisions: np.ndarray) -> np.ndarray:
        """Return the confusion matrix of some rows."""
        cells = shares.indices * self.size + decisions.repeat(np.diff(shares.indptr))
        return np.bincount(cells, shares.data, self.size**2).reshape(self.size, self.size)

    def follow_the_gradient(self) -> None:
        """Step from the likeliest class towards each gradient, and keep the best matrix."""
        self.gains = gains = np.eye(self.size)
        # Decisions drawn from the probabilities leave no cell empty, where a slope may not exist.
        drawn, best = self.shares.T @ self.probabilities * self.is_seen, -np.inf
        steps = np.clip(_SCORES_IN_ALL_STEPS // self.probabilities.size, _MIN_STEPS, _MAX_STEPS)
        for step in range(steps):
            decisions = self.expected(gains).argmax(axis=1)
            confusion = self.count(self.shares, decisions)
            if (value := self.value(confusion)) > best and np.ptp(decisions):
                self.gains, best = gains, value
            smoothed = confusion + drawn / (step + 1) ** 2
            gains = gains + (self.gradient(smoothed / smoothed.sum()) - gains) * 2 / (step + 2)
        self.by_row = self.expected(self.gains)
        self.decisions = self.by_row.argmax(axis=1)
        self._set_confusion(self.count(self.shares, self.decisions))
        if self.best == -np.inf:
            raise ValueError("the metric is not a finite number for any decisions that were tried")

    def _set_confusion(self, confusion: np.ndarray) -> None:
        self.confusion = np.where(confusion > 1e-15, confusion, 0.0)  # rounding of a difference
        self.best, self.slopes = self.value(self.confusion), self.gradient(self.confusion)

    def directions(self, is_ordered: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the search directions: a mask of decisions, and the classes where they gain."""
        places = np.arange(self.size)
        for place in places[self.is_seen][int(is_ordered) :]:
            yield (places >= place if is_ordered else places == place), np.ones(self.size)
            if not is_ordered and self.size > 2:
                yield places == place, 1.0 * (places == place)

    def move_boundary(self, group: np.ndarray, classes: np.ndarray) -> bool:
        """Raise or lower the gains of a group of decisions, if that clearly helps."""
        is_inside = group[self.decisions]
        rates = (
            np.ones(len(is_inside)) if classes.all() else self.probabilities[:, classes.argmax()]
        )
        moves = [self._best_move(group, rates, is_inside, sign) for sign in (1, -1)]
        move = max(filter(None, moves), key=lambda move: move.score, default=None)
        if move is None or move.score <= self.best:
            return False
        self.gains = self.gains + move.step * np.outer(classes, group)
        first = int(group.argmax())  # a group is a run of decisions
        self.by_row[:, first : first + group.sum()] += move.step * rates[:, None]
        self.decisions[move.rows] = move.rivals
        self._set_confusion(move.confusion)
        return True

    def _best_move(
        self, group: np.ndarray, rates: np.ndarray, is_inside: np.ndarray, sign: int
    ) -> _Move | None:
        """Return the best step into the group, or with sign -1 out of it."""
        rows = np.flatnonzero((is_inside == (sign < 0)) & (rates > 0))
        options = np.flatnonzero((group == (sign > 0)) & self.is_seen)
        own_rows = np.count_nonzero(self.decisions == group.argmax())
        reach = 200 + 2 * max(own_rows, len(is_inside) // self.size)
        if len(options) > 1 and len(rows) > 2 * reach:
            # Among ordered decisions, the first rows to cross are close to the nearest one.
            leads = (
                self.by_row[rows, self.decisions[rows]] - self.by_row[rows, options[min(sign, 0)]]
            )
            rows = rows[np.argpartition(leads, 2 * reach)[: 2 * reach]]
        rivals = options[self.by_row[np.ix_(rows, options)].argmax(axis=1)]
        steps = (self.by_row[rows, self.decisions[rows]] - self.by_row[rows, rivals]) / rates[rows]
        nearest = np.argpartition(steps, min(reach, len(steps) - 1))[:reach]
        nearest = nearest[np.argsort(steps[nearest])]
        rows, rivals, steps = rows[nearest], rivals[nearest], steps[nearest]
        # A cut lies between two rows that differ by more than rounding.
        cuts = np.flatnonzero(np.isfinite(steps[1:]) & (steps[1:] > steps[:-1] * (1 + 1e-6) + 1e-9))
        if not len(cuts):
            return None
        shares, own = self.shares[rows], self.decisions[rows]
        slopes, places = shares @ self.slopes, np.arange(len(rows))
        changes = slopes[places, rivals] - slopes[places, own]
        errors = np.sqrt(np.cumsum(changes**2)[cuts])
        margins = np.minimum(_STANDARD_ERRORS * errors, _MAX_MARGIN * max(1, abs(self.best)))
        best, confusion, done = None, self.confusion, 0
        for index in self._candidate_cuts(changes.cumsum()[cuts] - margins):
            end = cuts[index] + 1
            part = shares[done:end]
            change = self.count(part, rivals[done:end]) - self.count(part, own[done:end])
            confusion, done = np.maximum(confusion + change, 0), end
            score = self.value(confusion) - margins[index]
            if best is None or score > best.score:
                step = sign * float(steps[end - 1] + steps[end]) / 2
                best = _Move(score, step, rows[:end], rivals[:end], confusion)
        return best

    def _candidate_cuts(self, estimates: np.ndarray) -> list[int]:
        """Return some cuts. First-order estimates of the gain hold only for small moves."""
        if self.size <= _FEW_CLASSES:
            edges = np.unique(np.geomspace(1, len(estimates) + 1, _CUTS).astype(int)) - 1
            return [int(a + estimates[a:b].argmax()) for a, b in pairwise(edges)]
        if estimates[best := estimates.argmax()] <= 0:
            return []
        return sorted({int(estimates[: (best >> halvings) + 1].argmax()) for halvings in range(6)})


def _smoothed_labels(rows: HeldOut, counts: np.ndarray) -> sparse.csr_array:
    """Return each row's share of each class, with the classes' totals kept.

    The few rows of a rare class would be fitted one by one. So part of its weight goes to all
    rows, in proportion to their probability for it.
    """
    shape, trust = rows.probabilities.shape, np.minimum(counts / _ENOUGH_ROWS, 1)
    expected = rows.weights @ rows.probabilities
    trust[expected == 0] = 1
    cells = np.arange(shape[0]), rows.labels
    shares = sparse.csr_array((rows.weights * trust[rows.labels], cells), shape)
    if (trust < 1).any():
        totals = np.bincount(rows.labels, rows.weights, shape[1])
        factors = (1 - trust) * totals / np.where(expected > 0, expected, 1)
        shares = shares + sparse.csr_array(rows.probabilities * factors * rows.weights[:, None])
    return shares


def _readable(gains: np.ndarray, is_seen: np.ndarray) -> np.ndarray:
    costs = gains[:, is_seen].max(axis=1, keepdims=True) - gains
    if len(undominated(costs[:, is_seen])) < 2:  # one decision for all rows is no task
        costs = 1 - np.eye(len(costs))
    costs[:, ~is_seen] = 2 * costs[:, is_seen].max()
    costs /= costs[:, is_seen].sum() / np.count_nonzero(costs[:, is_seen])
    units = 10 ** (_DIGITS - 1 - np.floor(np.log10(np.where(costs > 0, costs, 1))))
    return np.asarray(np.round(costs * units) / units)
