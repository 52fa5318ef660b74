"""The usual measures. Each equals scikit-learn's, and its decisions are classes."""

from abc import ABC
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from convfy.metrics._base import Metric
from convfy.metrics._held_out import HeldOut, as_numpy
from convfy.metrics._label_sets import thresholds_task
from convfy.tasks import Task


def _ratio(top: np.ndarray | float, bottom: np.ndarray) -> np.ndarray:
    return np.asarray(np.divide(top, bottom, out=np.zeros(bottom.shape), where=bottom > 0))


class SmoothMetric(Metric, ABC):
    """A metric without steps, which has a formula for its gradient."""

    _is_smooth = True


class F1(SmoothMetric):
    """What macro and micro F1 share: they serve label sets too."""

    _takes_label_sets = True
    _is_pooled: ClassVar[bool]

    def __call__(self, confusion: Any) -> float:
        """Return the measure for `confusion[true class, decision]`, in counts or shares.

        For label sets it takes the 2 x 2 matrices of `multilabel_confusion_matrix`.
        """
        counts = as_numpy(confusion)
        if counts.shape[1:] != (2, 2):
            return super().__call__(counts)
        counts = counts.sum(axis=0, keepdims=True) if self._is_pooled else counts
        return float(
            _ratio(2 * counts[:, 1, 1], (counts[:, 1] + counts[:, :, 1]).sum(axis=1)).mean()
        )

    def _task_for(self, rows: HeldOut) -> Task:
        return (
            thresholds_task(rows, self._is_pooled)
            if rows.has_label_sets
            else super()._task_for(rows)
        )


@dataclass(frozen=True)
class MacroF1(F1):
    """The mean over classes, or labels, of 2 * hits / (rows of the class + decisions for it).

    >>> MacroF1()([[3, 1], [1, 3]])
    0.75
    """

    _is_pooled = False

    def value(self, confusion: np.ndarray) -> float:
        totals = confusion.sum(axis=0) + confusion.sum(axis=1)
        return float(_ratio(2 * confusion.diagonal(), totals)[totals > 0].mean())

    def gradient(self, confusion: np.ndarray) -> np.ndarray:
        inverse = _ratio(1, totals := confusion.sum(axis=0) + confusion.sum(axis=1))
        slopes = np.diag(2 * inverse) - 2 * confusion.diagonal() * inverse**2
        return np.asarray(slopes / np.count_nonzero(totals))


@dataclass(frozen=True)
class MicroF1(F1):
    """F1 of all labels' counts together. With one class in each row it is the accuracy."""

    _is_pooled = True

    def value(self, confusion: np.ndarray) -> float:
        return float(confusion.trace())

    def gradient(self, confusion: np.ndarray) -> np.ndarray:
        return np.eye(len(confusion))


@dataclass(frozen=True)
class MeanIoU(SmoothMetric):
    """The mean over classes of hits / (rows that have the class or are given it): Jaccard's index.

    >>> MeanIoU()([[3, 1], [1, 3]])
    0.6
    """

    def value(self, confusion: np.ndarray) -> float:
        unions = confusion.sum(axis=0) + confusion.sum(axis=1) - confusion.diagonal()
        return float(_ratio(confusion.diagonal(), unions)[unions > 0].mean())

    def gradient(self, confusion: np.ndarray) -> np.ndarray:
        inverse = _ratio(
            1, unions := confusion.sum(axis=0) + confusion.sum(axis=1) - confusion.diagonal()
        )
        per_miss = confusion.diagonal() * inverse**2
        return np.asarray(
            (np.diag(inverse + per_miss) - per_miss - per_miss[:, None]) / np.count_nonzero(unions)
        )


@dataclass(frozen=True)
class BalancedAccuracy(SmoothMetric):
    """The mean over classes of the share of their rows that are right."""

    def value(self, confusion: np.ndarray) -> float:
        rows = confusion.sum(axis=1)
        return float(_ratio(confusion.diagonal(), rows)[rows > 0].mean())

    def gradient(self, confusion: np.ndarray) -> np.ndarray:
        rows = confusion.sum(axis=1)
        return np.diag(_ratio(1 / np.count_nonzero(rows), rows))


@dataclass(frozen=True)
class QuadraticKappa(SmoothMetric):
    """Cohen's kappa with quadratic weights: 1 - squared error / that of shuffled decisions.

    The classes count as one step apart, in the order of their numbers or of an ordered Categorical.
    """

    is_ordered: ClassVar[bool] = True

    def value(self, confusion: np.ndarray) -> float:
        _, error, by_chance = self._errors(confusion)
        return float(1 - error / (by_chance @ confusion.sum(axis=0)))

    def gradient(self, confusion: np.ndarray) -> np.ndarray:
        squares, error, by_chance = self._errors(confusion)
        chance = by_chance @ confusion.sum(axis=0)
        return np.asarray((error / chance * by_chance - squares) / chance)

    def _errors(self, confusion: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
        """Return the squared distances, their mean, and each decision's mean by chance."""
        # As in scikit-learn, a class that is neither true nor decided takes no step.
        steps = np.cumsum(confusion.sum(axis=0) + confusion.sum(axis=1) > 0)
        squares = np.square(steps[:, None] - steps, dtype=float)
        return squares, np.vdot(squares, confusion), confusion.sum(axis=1) @ squares


@dataclass(frozen=True)
class Matthews(SmoothMetric):
    """Matthews' coefficient: the correlation of the one-hot classes and decisions."""

    def value(self, confusion: np.ndarray) -> float:
        true, decided = confusion.sum(axis=1), confusion.sum(axis=0)
        if min(np.count_nonzero(true), np.count_nonzero(decided)) < 2:
            return 0.0
        covariance = confusion.trace() - true @ decided
        return float(covariance / np.sqrt((1 - true @ true) * (1 - decided @ decided)))

    def gradient(self, confusion: np.ndarray) -> np.ndarray:
        true, decided = confusion.sum(axis=1), confusion.sum(axis=0)
        by_covariance = np.eye(len(true)) - true
        if np.count_nonzero(decided) < 2:  # the slope is infinite, in this direction
            return np.asarray(by_covariance)
        variance = 1 - decided @ decided
        spread = np.sqrt((1 - true @ true) * variance)
        return np.asarray(by_covariance / spread + self.value(confusion) * decided / variance)
