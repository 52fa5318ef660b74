"""Budgets: goals that rank the rows, and answer or flag those above a threshold."""

import warnings
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from convfy._arrays.types import Array
from convfy._checks import finite_number
from convfy._labels.cost_columns import is_cost_function
from convfy._labels.names import positive_place
from convfy.metrics._base import Metric
from convfy.metrics._held_out import HeldOut, effective_count
from convfy.metrics._ranking import (
    LEAST_PRIORITY,
    Ranking,
    chance_of_as_many,
    hair,
    hash_rows,
    keys_of,
)
from convfy.metrics._search import confusion_of
from convfy.tasks import CostMatrix, Reject, SingleLabelTask, ZeroOne

# A few rows without a mistake say nothing of an error rate.
_MIN_ROWS = 20
_ROUNDING = 1e-9
# A miss of this many standard errors costs a whole unit of the score, and one of two costs 0.012.
_RUINOUS_MISS = 6
# A fitted threshold has an error of its own, which more scored rows do not shrink.
_MAX_COUNTED_ROWS = 2500
# No hash lifts a priority of 0 this high.
_LEAST_SAVING = 2 * LEAST_PRIORITY
_TO_BREAK_TIES = "To break the ties, give the rows' features to DecisionRule.fit and predict"


class Cutoff(NamedTuple):
    """A budget's fitted threshold. `order` puts the columns in the budget's own."""

    budget: "Budget"
    order: np.ndarray
    threshold: float
    splits_tie: bool = False

    def priorities(self, probabilities: np.ndarray, costs: np.ndarray | None) -> np.ndarray:
        return self.budget._priorities(probabilities, costs, self.order)

    def decide(
        self, probabilities: np.ndarray, costs: np.ndarray | None, features: Any
    ) -> np.ndarray:
        priorities, hashes = self.priorities(probabilities, costs), None
        if self.splits_tie and (abs(priorities - self.threshold) <= hair(self.threshold)).any():
            if features is None:
                raise ValueError(
                    "some of these rows tie at the budget's threshold: pass features=, as in fit"
                )
            hashes = hash_rows(features, len(priorities))
        return self.decisions(probabilities, keys_of(priorities, hashes))

    def decisions(self, probabilities: np.ndarray, keys: np.ndarray) -> np.ndarray:
        return self.budget._decisions(probabilities, keys >= self.threshold, self.order)

    def moved(self, threshold: float, splits_tie: bool) -> "Cutoff":
        """Return it at another threshold, unless it takes all rows, none, or all that save."""
        if self.threshold in (np.inf, -np.inf, _LEAST_SAVING):
            return self
        return self._replace(threshold=max(threshold, _LEAST_SAVING), splits_tie=splits_tie)

    def reached(self, rows: HeldOut) -> dict[str, float]:
        """Return the budget's figures on these rows."""
        keys = keys_of(self.priorities(rows.probabilities, rows.costs), rows.hashes)
        places = np.append(np.argsort(self.order), rows.size)
        decisions, shape = (
            self.decisions(rows.probabilities, keys),
            (rows.size, rows.size + self.budget._further_decisions),
        )
        confusion = confusion_of(places[rows.labels], places[decisions], shape, rows.weights)
        return self.budget._figures(confusion)


class Budget(Metric, ABC):
    """A measure to make as good as possible, while another one stays within a limit."""

    _gain: ClassVar[str]
    """The name, among `_figures`, of the measure."""
    _limited: ClassVar[str]
    """The name of the figure that is limited."""
    _is_floor: ClassVar[bool]
    _is_searched = False
    confidence: float | None = None

    @property
    @abstractmethod
    def _limit(self) -> float: ...

    @abstractmethod
    def _rates(self, confusion: np.ndarray) -> dict[str, tuple[float, float]]:
        """Return each figure as the weight of some rows, and that of the rows they are among."""

    @abstractmethod
    def _priorities(self, probabilities: np.ndarray, costs: Any, order: np.ndarray) -> np.ndarray:
        """Return a number for each row. The highest are answered, or flagged, first."""

    @abstractmethod
    def _decisions(
        self, probabilities: np.ndarray, taken: np.ndarray, order: np.ndarray
    ) -> np.ndarray:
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
            advice = "Their features are equal too" if rows.hashes is not None else (_TO_BREAK_TIES)
            warnings.warn(
                f"{self} takes {share:.1%} of the rows, because their probabilities tie. {advice}",
                stacklevel=5,
            )

    def _with_hit_rate(self, ranking: Ranking, floor: float, min_rows: float) -> np.ndarray:
        """Return the cuts whose hit rate reaches `floor`."""
        if self.confidence is not None:
            return np.flatnonzero(ranking.proven_rates(floor, self.confidence))
        is_enough = ranking.counts >= min_rows - _ROUNDING
        return np.flatnonzero(is_enough & (ranking.hit_rates >= floor - _ROUNDING))

    def _best_hit_rate(self, ranking: Ranking, min_rows: float) -> tuple[float, float]:
        """Return the best hit rate that can be had, rounded down, and its share of the rows."""
        rates = np.where(ranking.counts >= min_rows - _ROUNDING, ranking.hit_rates, -1)
        cut = np.flatnonzero(rates >= rates.max() - _ROUNDING)[-1]
        return np.floor(rates[cut] * 1e4 + 1e-6) / 1e4, ranking.shares[cut]

    @property
    def _with_confidence(self) -> str:
        return "" if self.confidence is None else f" with confidence {self.confidence:g}"


@dataclass(frozen=True)
class RejectAll(Reject):
    """Rejects every row, which no cost above 0 does for a probability of 1."""

    def _best_decision_by_scores(self, mean: Array, scores: Array) -> Array:
        return super()._best_decision_by_scores(0 * mean - 1, scores)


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

    def _priorities(self, probabilities: np.ndarray, costs: Any, order: np.ndarray) -> np.ndarray:
        return np.asarray(probabilities.max(axis=1))

    def _decisions(
        self, probabilities: np.ndarray, taken: np.ndarray, order: np.ndarray
    ) -> np.ndarray:
        return np.where(taken, probabilities.argmax(axis=1), len(order))

    def _task_at(self, cutoff: Cutoff, rows: HeldOut) -> Reject:
        if cutoff.threshold == np.inf:
            return RejectAll(_ROUNDING, rows.size)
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
        cut = int(np.argmax(ranking.shares >= self.share - _ROUNDING))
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
        min_rows = min(_MIN_ROWS, ranking.counts[-1] / 10)
        if len(allowed := self._with_hit_rate(ranking, 1 - self.rate, min_rows)):
            return int(allowed[-1])
        if self.fallback:
            return None
        accuracy, share = self._best_hit_rate(ranking, min_rows)
        raise ValueError(
            f"no threshold has an error rate of {self.rate:g}{self._with_confidence}. The least is "
            f"{1 - accuracy:g}, which answers {share:.1%} of these rows. To reject every row "
            "instead, pass fallback=True"
        )


class FlagBudget(Budget):
    """It flags the rows that are most likely positive, of two classes.

    In its confusion matrix, the positive class is the second.
    """

    pos_label: Any

    def _order(self, classes: np.ndarray, levels: list[Any] | None) -> np.ndarray:
        positive = positive_place(classes, self.pos_label)
        return np.array([1 - positive, positive])

    def _rates(self, confusion: np.ndarray) -> dict[str, tuple[float, float]]:
        caught, flagged = confusion[1, 1], confusion[:, 1].sum()
        return {
            "flagged": (flagged, confusion.sum()),
            "precision": (caught, flagged),
            "recall": (caught, confusion[1].sum()),
        }

    def _priorities(self, probabilities: np.ndarray, costs: Any, order: np.ndarray) -> np.ndarray:
        if costs is None:
            return np.asarray(probabilities[:, order[1]])
        return np.asarray(np.vecdot(probabilities, costs[..., order[0]] - costs[..., order[1]]))

    def _decisions(
        self, probabilities: np.ndarray, taken: np.ndarray, order: np.ndarray
    ) -> np.ndarray:
        return np.asarray(np.where(taken, order[1], order[0]))

    def _cutoff(self, rows: HeldOut) -> Cutoff:
        if not np.ptp(rows.labels):
            raise ValueError("labels needs at least 2 classes, but has only one")
        return super()._cutoff(rows)

    def _task_at(self, cutoff: Cutoff, rows: HeldOut) -> SingleLabelTask:
        if rows.costs is not None:
            return ZeroOne()  # as in the estimators, costs per row take its table's place
        threshold = np.clip(cutoff.threshold, LEAST_PRIORITY, 1 - 1e-16)
        costs = np.array([[0, threshold], [1 - threshold, 0]])
        return CostMatrix(costs[np.ix_(cutoff.order, cutoff.order)], rows.classes)


@dataclass(frozen=True)
class PrecisionAtRecall(FlagBudget):
    """The highest precision, while catching at least `floor` of the positive rows.

    Args:
        floor: the least recall.
        confidence: as for `SelectiveError`.
        pos_label: the positive class. Text labels need it; of two numbers it is the larger.
    """

    floor: float
    confidence: float | None = None
    _: KW_ONLY
    pos_label: Any = None
    _gain, _limited, _is_floor = "precision", "recall", True

    def __post_init__(self) -> None:
        self._check_share("floor", may_be=1)
        self._check_confidence()

    @property
    def _limit(self) -> float:
        return self.floor

    def _choose(self, ranking: Ranking, rows: HeldOut) -> int:
        recalls = ranking.hits / ranking.hits[-1]
        is_allowed = recalls >= self.floor - _ROUNDING
        if self.confidence is not None:
            # Recall only rises from cut to cut, so one test covers them all.
            positive = self._order(rows.names, rows.levels)[1]
            count = effective_count(rows.weights[rows.labels == positive])
            is_allowed = chance_of_as_many(recalls, count, self.floor) <= 1 - self.confidence
            if not is_allowed.any():
                raise ValueError(
                    f"{count:.0f} positive rows are too few to show a recall of {self.floor:g}"
                    f"{self._with_confidence}"
                )
        return int(np.argmax(np.where(is_allowed, ranking.hit_rates, -1).round(12)))


@dataclass(frozen=True)
class RecallAtPrecision(FlagBudget):
    """The highest recall, while at least `floor` of the flagged rows are positive.

    The arguments are those of `PrecisionAtRecall`. If no threshold is enough, the fit raises
    ValueError with the best precision that can be had.
    """

    floor: float
    confidence: float | None = None
    _: KW_ONLY
    pos_label: Any = None
    _gain, _limited, _is_floor = "recall", "precision", True

    def __post_init__(self) -> None:
        self._check_share("floor", may_be=1)
        self._check_confidence()

    @property
    def _limit(self) -> float:
        return self.floor

    def _choose(self, ranking: Ranking, rows: HeldOut) -> int:
        min_rows = min(_MIN_ROWS, ranking.hits[-1] * ranking.counts[-1] / 10)
        if len(allowed := self._with_hit_rate(ranking, self.floor, min_rows)):
            return int(allowed[ranking.hits[allowed].argmax()])
        precision, share = self._best_hit_rate(ranking, min_rows)
        raise ValueError(
            f"no threshold has a precision of {self.floor:g}{self._with_confidence}. The best is "
            f"{precision:g}, which flags {share:.1%} of these rows"
        )


@dataclass(frozen=True)
class Capacity(FlagBudget):
    """The most positives caught, while flagging at most `share` of the rows. Its value is recall.

    With costs per row it flags those with the largest expected saving, and none that would save
    nothing. Scorers then give minus the mean cost.

    Args:
        share: the share of rows that can be checked.
        costs: a function from X to costs per row, such as `CostColumns`. An array of them can be
            passed to `fit` and `predict` instead.
        pos_label: the class that a flag stands for. By default it is that of `costs`, or the
            larger of two numbers.
    """

    share: float
    costs: Any = None
    _: KW_ONLY
    pos_label: Any = None
    _gain, _limited, _is_floor = "recall", "flagged", False
    _takes_costs = True

    def __post_init__(self) -> None:
        self._check_share("share", may_be=1)
        if self.costs is not None and not is_cost_function(self.costs):
            raise TypeError(
                f"costs must be a function of X, such as CostColumns, got {self.costs!r:.200}"
            )
        if self.pos_label is None:
            object.__setattr__(self, "pos_label", getattr(self.costs, "pos_label", None))

    @property
    def _limit(self) -> float:
        return self.share

    def _choose(self, ranking: Ranking, rows: HeldOut) -> int | None:
        allowed = np.flatnonzero(ranking.shares <= self.share + _ROUNDING)
        cut = int(allowed[-1]) if len(allowed) else None
        if cut is None and rows.hashes is None and rows.costs is None:
            raise ValueError(
                f"{ranking.shares[0]:.1%} of the rows have the highest probability, which is over "
                f"the capacity. {_TO_BREAK_TIES}"
            )
        if rows.costs is None or cut is None or ranking.thresholds[cut] > 0:
            self._warn_of_ties(ranking, cut, rows)
        return cut

    def _cutoff(self, rows: HeldOut) -> Cutoff:
        cutoff = super()._cutoff(rows)
        if rows.costs is None or cutoff.threshold > _LEAST_SAVING:
            return cutoff
        return Cutoff(self, cutoff.order, _LEAST_SAVING)
