"""Budgets for flagging the rows of a positive class."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from convfy._arrays import dot, namespace
from convfy._arrays.types import SameArray
from convfy._labels.cost_columns import is_cost_function
from convfy._labels.names import positive_place
from convfy.metrics._cutoffs import LEAST_SAVING, MIN_ROWS, TO_BREAK_TIES, Budget, Cutoff
from convfy.metrics._held_out import HeldOut, effective_count
from convfy.metrics._ranking import LEAST_PRIORITY, SLACK, Ranking, chance_of_as_many
from convfy.tasks import CostMatrix, SingleLabelTask, ZeroOne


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

    def _priorities(self, probabilities: SameArray, costs: Any, order: np.ndarray) -> SameArray:
        if costs is None:
            return probabilities[:, order[1]]
        return dot(probabilities, costs[..., order[0]] - costs[..., order[1]])

    def _decisions(
        self, probabilities: SameArray, taken: SameArray, order: np.ndarray
    ) -> SameArray:
        return namespace(probabilities).where(taken, order[1], order[0])

    def _cutoff(self, rows: HeldOut) -> Cutoff:
        rows.check_classes()
        return super()._cutoff(rows)

    def _task_at(self, cutoff: Cutoff, rows: HeldOut) -> SingleLabelTask:
        if rows.costs is not None:
            return ZeroOne()  # as in the estimators, costs per row take its table's place
        threshold = np.clip(cutoff.threshold, LEAST_PRIORITY, 1 - 1e-16)
        costs = np.array([[0, threshold], [1 - threshold, 0]])
        return CostMatrix(costs[np.ix_(cutoff.order, cutoff.order)], rows.classes)


@dataclass(frozen=True)
class Floor(FlagBudget):
    """It keeps one of precision and recall at `floor` or above."""

    floor: float
    confidence: float | None = None
    _: KW_ONLY
    pos_label: Any = None
    _is_floor = True

    def __post_init__(self) -> None:
        self._check_share("floor", may_be=1)
        self._check_confidence()

    @property
    def _limit(self) -> float:
        return self.floor


@dataclass(frozen=True)
class PrecisionAtRecall(Floor):
    """The highest precision, while catching at least `floor` of the positive rows.

    Args:
        floor: the least recall.
        confidence: as for `SelectiveError`.
        pos_label: the positive class. Text labels need it; of two numbers it is the larger.
    """

    _gain, _limited = "precision", "recall"
    _is_safer_with_more_rows = True

    def _choose(self, ranking: Ranking, rows: HeldOut) -> int:
        recalls = ranking.hits / ranking.hits[-1]
        is_allowed = recalls >= self.floor - SLACK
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
class RecallAtPrecision(Floor):
    """The highest recall, while at least `floor` of the flagged rows are positive.

    The arguments are those of `PrecisionAtRecall`. If no threshold is enough, the fit raises
    ValueError with the best precision that can be had.
    """

    _gain, _limited = "recall", "precision"

    def _choose(self, ranking: Ranking, rows: HeldOut) -> int:
        min_rows = min(MIN_ROWS, ranking.hits[-1] * ranking.counts[-1] / 10)
        if len(allowed := ranking.cuts_with_rate(self.floor, self.confidence, min_rows)):
            return int(allowed[ranking.hits[allowed].argmax()])
        precision, share = ranking.best_rate(min_rows)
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
        of_costs = getattr(self.costs, "pos_label", None)
        if self.pos_label is None:
            object.__setattr__(self, "pos_label", of_costs)
        elif of_costs not in (None, self.pos_label):
            raise ValueError(f"pos_label is {self.pos_label!r}, but that of costs is {of_costs!r}")

    @property
    def _limit(self) -> float:
        return self.share

    def _choose(self, ranking: Ranking, rows: HeldOut) -> int | None:
        allowed = np.flatnonzero(ranking.shares <= self.share + SLACK)
        cut = int(allowed[-1]) if len(allowed) else None
        if cut is None and rows.hashes is None and rows.costs is None:
            raise ValueError(
                f"{ranking.shares[0]:.1%} of the rows have the highest probability, which is over "
                f"the capacity. {TO_BREAK_TIES}"
            )
        if rows.costs is None or cut is None or ranking.thresholds[cut] > 0:
            self._warn_of_ties(ranking, cut, rows)
        return cut

    def _cutoff(self, rows: HeldOut) -> Cutoff:
        cutoff = super()._cutoff(rows)
        if rows.costs is None or cutoff.threshold > LEAST_SAVING:
            return cutoff
        return Cutoff(self, cutoff.order, LEAST_SAVING)
