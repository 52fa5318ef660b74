"""Budgets for a model that may reject."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from convfy._arrays import argmax, namespace, row_max
from convfy._arrays.types import Array, SameArray
from convfy.metrics._cutoffs import MIN_ROWS, Budget, Cutoff
from convfy.metrics._held_out import HeldOut
from convfy.metrics._ranking import SLACK, Ranking
from convfy.tasks import Reject


@dataclass(frozen=True)
class RejectAll(Reject):
    """Rejects every row, which no cost above 0 does for a probability of 1."""

    cost: float = 1e-16

    def _best_decision_by_scores(self, mean: Array, scores: Array) -> Array:
        xp = namespace(mean)
        return xp.full_like(xp.argmax(scores, axis=-1), mean.shape[-1])


class AnswerBudget(Budget):
    """It answers the rows with the highest top probability. Its last decision is "reject"."""

    _further_decisions = 1

    def _rates(self, confusion: np.ndarray) -> dict[str, tuple[float, float]]:
        answers = confusion[:, : len(confusion)]
        answered = answers.sum()
        return {
            "coverage": (answered, confusion.sum()),
            "error": (answered - answers.trace(), answered),
        }

    def _priorities(self, probabilities: SameArray, costs: Any, order: np.ndarray) -> SameArray:
        return row_max(probabilities)[:, 0]

    def _decisions(
        self, probabilities: SameArray, taken: SameArray, order: np.ndarray
    ) -> SameArray:
        return namespace(probabilities).where(taken, argmax(probabilities), len(order))

    def _task_at(self, cutoff: Cutoff, rows: HeldOut) -> Reject:
        if cutoff.threshold == np.inf:
            return RejectAll(n_classes=rows.size)
        # To answer every row, go under the least that a top probability can be.
        return Reject(np.clip(1 - cutoff.threshold, 1e-16, 1 - 0.5 / rows.size), rows.size)


@dataclass(frozen=True)
class Coverage(AnswerBudget):
    """The fewest errors while answering `share` of the rows. Its value is the answers' error rate.

    >>> Coverage(0.5).fit_task([[1.0, 0.0], [0.5, 0.5]], [0, 1])
    Reject(cost=0.25, n_classes=2)
    """

    share: float
    greater_is_better = False
    _gain, _limited, _is_floor = "error", "coverage", True

    def __post_init__(self) -> None:
        self._check_share("share", may_be=1)

    @property
    def _limit(self) -> float:
        return self.share

    def _choose(self, ranking: Ranking, rows: HeldOut) -> int:
        cut = int(np.argmax(ranking.shares >= self.share - SLACK))
        self._warn_of_ties(ranking, cut, rows)
        return cut


@dataclass(frozen=True)
class SelectiveError(AnswerBudget):
    """The most answers, with at most `rate` of them wrong. Its value is the share answered.

    Args:
        rate: the largest error rate of the answers.
        confidence: the probability with which the true rate is within `rate`. Without one, the
            rate is met on the held-out rows, and about half of all fits are a little over.
        fallback: whether to reject every row if no threshold is enough. Otherwise the fit raises
            ValueError, with the least rate that can be had.
    """

    rate: float
    confidence: float | None = None
    fallback: bool = False
    _gain, _limited, _is_floor = "coverage", "error", False

    def __post_init__(self) -> None:
        self._check_share("rate", may_be=0)
        self._check_confidence()

    @property
    def _limit(self) -> float:
        return self.rate

    def _choose(self, ranking: Ranking, rows: HeldOut) -> int | None:
        min_rows = min(MIN_ROWS, ranking.counts[-1] / 10)
        if len(allowed := ranking.cuts_with_rate(1 - self.rate, self.confidence, min_rows)):
            return int(allowed[-1])
        if self.fallback:
            return None
        accuracy, share = ranking.best_rate(min_rows)
        raise ValueError(
            f"no threshold has an error rate of {self.rate:g}{self._with_confidence}. The least is "
            f"{1 - accuracy:g}, which answers {share:.1%} of these rows. To reject every row "
            "instead, pass fallback=True"
        )
