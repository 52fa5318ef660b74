"""Budgets for a model that may reject. The last column of their confusion matrix is "reject"."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from convfy._checks import finite_number
from convfy.metrics._base import Metric
from convfy.metrics._held_out import HeldOut
from convfy.tasks import Reject

# A few rows without a mistake say nothing of an error rate.
_MIN_ANSWERS = 20
_ROUNDING = 1e-9


def coverage(confusion: np.ndarray) -> float:
    """Return the share of rows that are answered."""
    return float(confusion[:, : len(confusion)].sum() / confusion.sum())


def selective_error(confusion: np.ndarray) -> float:
    """Return the share of answers that are wrong; 0 if there are none."""
    answers = confusion[:, : len(confusion)]
    return float(1 - answers.trace() / answers.sum()) if answers.any() else 0.0


class Budget(Metric, ABC):
    """Its task is `Reject`, which answers the rows whose top probability passes a threshold."""

    _further_decisions = 1

    @abstractmethod
    def spent(self, confusion: np.ndarray) -> float:
        """Return the figure that the budget limits."""

    @abstractmethod
    def _choose(self, counts: np.ndarray, coverages: np.ndarray, errors: np.ndarray) -> int:
        """Return the best of the thresholds, which answer ever more rows."""

    def _task_for(self, rows: HeldOut) -> Reject:
        confidence = rows.probabilities.max(axis=1)
        order = np.argsort(-confidence)
        confidence, weights = confidence[order], rows.weights[order]
        is_wrong = (rows.probabilities.argmax(axis=1) != rows.labels)[order]
        below = np.append(confidence[1:], 0.0)
        # Probabilities that differ only by rounding, as a forest's sums do, stay together.
        ends = np.flatnonzero(confidence - below > 1e-14)
        coverages = weights.cumsum()[ends]
        end = ends[
            self._choose(ends + 1, coverages, (weights * is_wrong).cumsum()[ends] / coverages)
        ]
        size = rows.probabilities.shape[1]
        # To answer every row, new ones too, go under the least that a top probability can be.
        threshold = (confidence[end] + below[end]) / 2 if below[end] else 0.5 / size
        return Reject(1 - threshold, size)


@dataclass(frozen=True)
class Coverage(Budget):
    """The fewest errors while answering `share` of the rows. Its value is the answers' error rate.

    >>> Coverage(0.5).fit_task([[1.0, 0.0], [0.5, 0.5]], [0, 1])
    Reject(cost=0.25, n_classes=2)
    """

    share: float
    greater_is_better = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "share", finite_number("share", self.share))
        if not 0 < self.share <= 1:
            raise ValueError(f"share must be above 0 and at most 1, got {self.share}")

    def value(self, confusion: np.ndarray) -> float:
        return selective_error(confusion)

    def spent(self, confusion: np.ndarray) -> float:
        return coverage(confusion)

    def _choose(self, counts: np.ndarray, coverages: np.ndarray, errors: np.ndarray) -> int:
        return int(np.argmax(coverages >= self.share - _ROUNDING))


@dataclass(frozen=True)
class SelectiveError(Budget):
    """The most answers, with at most `rate` of them wrong. Its value is the share answered.

    `fit_task` raises ValueError, with the least rate that can be had, if no threshold is enough.
    """

    rate: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "rate", finite_number("rate", self.rate))
        if not 0 <= self.rate < 1:
            raise ValueError(f"rate must be from 0 to below 1, got {self.rate}")

    def value(self, confusion: np.ndarray) -> float:
        return coverage(confusion)

    def spent(self, confusion: np.ndarray) -> float:
        return selective_error(confusion)

    def _choose(self, counts: np.ndarray, coverages: np.ndarray, errors: np.ndarray) -> int:
        errors = np.where(counts >= min(_MIN_ANSWERS, counts[-1] / 10), errors, np.inf)
        if len(allowed := np.flatnonzero(errors <= self.rate + _ROUNDING)):
            return int(allowed[-1])
        nearest = np.flatnonzero(errors == errors.min())[-1]
        raise ValueError(
            f"no threshold has an error rate of {self.rate:g}. The least is "
            f"{np.ceil(errors[nearest] * 1e4) / 1e4:g}, which answers {coverages[nearest]:.1%} of "
            "the rows"
        )
