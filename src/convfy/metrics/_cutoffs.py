"""What all budgets share: they rank the rows, and answer or flag those above a threshold."""

import warnings
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from convfy._arrays.types import SameArray
from convfy._checks import finite_number
from convfy.metrics._base import Metric
from convfy.metrics._hashing import hash_rows
from convfy.metrics._held_out import HeldOut
from convfy.metrics._ranking import LEAST_PRIORITY, Ranking, keys_of, tie_width
from convfy.metrics._search import confusion_of
from convfy.tasks import SingleLabelTask

# A few rows without a mistake say nothing of an error rate.
MIN_ROWS = 20
# A miss of this many standard errors costs a whole unit of the score, and one of two costs 0.012.
_RUINOUS_MISS = 6
# A fitted threshold has an error of its own, which more scored rows do not shrink.
_MAX_COUNTED_ROWS = 2500
# No hash lifts a priority of 0 this high.
LEAST_SAVING = 2 * LEAST_PRIORITY
TO_BREAK_TIES = "To break the ties, give the rows' features to DecisionRule.fit and predict"


class Cutoff(NamedTuple):
    """A budget's fitted threshold. `order` puts the columns in the budget's own."""

    budget: "Budget"
    order: np.ndarray
    threshold: float
    splits_tie: bool = False

    def priorities(self, probabilities: SameArray, costs: SameArray) -> SameArray:
        return self.budget._priorities(probabilities, costs, self.order)

    def decide(self, probabilities: SameArray, costs: SameArray, features: Any) -> SameArray:
        priorities, hashes = self.priorities(probabilities, costs), None
        if (
            self.splits_tie
            and (abs(priorities - self.threshold) <= tie_width(self.threshold)).any()
        ):
            if features is None:
                raise ValueError(
                    "some of these rows tie at the budget's threshold: pass features=, as in fit"
                )
            hashes = hash_rows(features, len(priorities))
        return self.decisions(probabilities, keys_of(priorities, hashes))

    def decisions(self, probabilities: SameArray, keys: SameArray) -> SameArray:
        return self.budget._decisions(probabilities, keys >= self.threshold, self.order)

    def moved(self, threshold: float, splits_tie: bool) -> "Cutoff":
        """Return it at another threshold, unless it takes all rows, none, or all that save."""
        if self.threshold in (np.inf, -np.inf, LEAST_SAVING):
            return self
        # A bound that was shown with a confidence is never loosened.
        is_looser = (threshold > self.threshold) == self.budget._is_safer_with_more_rows
        if self.budget.confidence is not None and is_looser:
            return self
        return self._replace(threshold=max(threshold, LEAST_SAVING), splits_tie=splits_tie)

    def reached(self, rows: HeldOut) -> dict[str, float]:
        """Return the budget's figures on these rows."""
        keys = keys_of(self.priorities(rows.probabilities, rows.costs), rows.hashes)
        places = np.append(np.argsort(self.order), rows.size)
        decisions = self.decisions(rows.probabilities, keys)
        shape = rows.size, rows.size + self.budget._further_decisions
        confusion = confusion_of(places[rows.labels], places[decisions], shape, rows.weights)
        return self.budget._figures(confusion)


class Budget(Metric, ABC):
    """A measure to make as good as possible, while another one stays within a limit."""

    _gain: ClassVar[str]
    """The name, among `_figures`, of the measure."""
    _limited: ClassVar[str]
    """The name of the figure that is limited."""
    _is_floor: ClassVar[bool]
    _is_safer_with_more_rows: ClassVar[bool] = False
    """Whether a bound with a confidence still holds at a lower threshold, not at a higher one."""
    _is_searched = False
    confidence: float | None = None

    @property
    @abstractmethod
    def _limit(self) -> float: ...

    @abstractmethod
    def _rates(self, confusion: np.ndarray) -> dict[str, tuple[float, float]]:
        """Return each figure as the weight of some rows, and that of the rows they are among."""

    @abstractmethod
    def _priorities(self, probabilities: SameArray, costs: Any, order: np.ndarray) -> SameArray:
        """Return a number for each row. The highest are answered, or flagged, first."""

    @abstractmethod
    def _decisions(
        self, probabilities: SameArray, taken: SameArray, order: np.ndarray
    ) -> SameArray:
        """Return the decisions, given which rows are above the threshold."""

    @abstractmethod
    def _choose(self, ranking: Ranking, rows: HeldOut) -> int | None:
        """Return the best cut that keeps the budget, or None to take no row."""

    @abstractmethod
    def _task_at(self, cutoff: Cutoff, rows: HeldOut) -> SingleLabelTask:
        """Return the task that decides as the cutoff does, ties aside."""

    def _figures(self, confusion: np.ndarray) -> dict[str, float]:
        rates = self._rates(confusion).items()
        return {name: float(part / whole) if whole else 0.0 for name, (part, whole) in rates}

    def value(self, confusion: np.ndarray) -> float:
        return self._figures(confusion)[self._gain]

    def spent(self, confusion: np.ndarray) -> float:
        """Return the figure that the budget limits."""
        return self._figures(confusion)[self._limited]

    def _penalty(self, confusion: np.ndarray, rows: float) -> float:
        """Return what a score loses for a broken budget, on this many rows."""
        miss = (self._limit - self.spent(confusion)) * (1 if self._is_floor else -1)
        count = rows * self._rates(confusion)[self._limited][1] / confusion.sum()
        if miss <= 0 or not count:
            return 0.0
        count = min(count, _MAX_COUNTED_ROWS)
        # The second term keeps a limit of 0 or 1 from having no error at all.
        error = np.sqrt(self._limit * (1 - self._limit) / count + 1 / count**2)
        return float((miss / error / _RUINOUS_MISS) ** 4)

    def _cutoff(self, rows: HeldOut) -> Cutoff:
        order = self._order(rows.names, rows.levels)
        priorities = self._priorities(rows.probabilities, rows.costs, order)
        is_hit = self._decisions(rows.probabilities, np.array(True), order) == rows.labels
        ranking = Ranking.of(priorities, rows.hashes, is_hit, rows.weights, self.confidence is None)
        if (cut := self._choose(ranking, rows)) is None:
            return Cutoff(self, order, np.inf)
        return Cutoff(self, order, float(ranking.thresholds[cut]), bool(ranking.splits_tie[cut]))

    def _task_for(self, rows: HeldOut) -> SingleLabelTask:
        return self._task_at(self._cutoff(rows), rows)

    def _check_share(self, name: str, may_be: int | None) -> None:
        """Check that a field is between 0 and 1, or the one end that it `may_be`."""
        value = finite_number(name, getattr(self, name))
        if not (0 < value < 1 or value == may_be):
            ends = {None: "above 0 and below 1", 0: "from 0 to below 1", 1: "above 0 and at most 1"}
            raise ValueError(f"{name} must be {ends[may_be]}, got {value}")
        object.__setattr__(self, name, value)

    def _check_confidence(self) -> None:
        if self.confidence is not None:
            self._check_share("confidence", None)

    def _warn_of_ties(self, ranking: Ranking, cut: int | None, rows: HeldOut) -> None:
        """Warn if ties keep a share of the rows far from the one that was asked for."""
        share = 0.0 if cut is None else ranking.shares[cut]
        allowed = max(min(0.02, self._limit / 5), 2 * rows.weights.max() / rows.weights.sum())
        if abs(share - self._limit) > allowed:
            advice = "Their features are equal too" if rows.hashes is not None else TO_BREAK_TIES
            warnings.warn(
                f"{self} takes {share:.1%} of the rows, because their probabilities tie. {advice}",
                stacklevel=5,
            )

    @property
    def _with_confidence(self) -> str:
        return "" if self.confidence is None else f" with confidence {self.confidence:g}"
