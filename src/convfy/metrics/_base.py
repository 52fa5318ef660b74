"""`Metric`."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, ClassVar

import numpy as np

from convfy._checks import check_takes_one
from convfy._labels.names import are_numbers, level_order
from convfy.metrics._held_out import HeldOut, as_numpy
from convfy.metrics._search import Objective, best_costs
from convfy.tasks import CostMatrix, Task
from convfy.tasks._names import MAX_SIDE

# The step of a finite difference, in shares of all rows.
_STEP = 1e-7


class Metric:
    """A measure of the whole confusion matrix. `Metric(function)` makes your own.

    The best classifier for such a measure takes the Bayes decision of a cost matrix: the measure's
    gradient at that classifier's own confusion matrix (Narasimhan et al.). `fit_task`
    finds that matrix.

    Args:
        function: takes `confusion[true class, decision]`, as shares that sum to 1, and returns a
            number. A subclass can define `value` in its place.
        greater_is_better: False for a measure of error.

    >>> worst_recall = Metric(lambda it: min(it.diagonal() / it.sum(axis=1)))
    >>> worst_recall([[8, 2], [5, 5]])
    0.5
    """

    greater_is_better = True
    is_ordered: ClassVar[bool] = False
    """Whether the order of the classes matters."""
    function: Callable[[np.ndarray], float]
    _further_decisions: ClassVar[int] = 0
    _is_searched: ClassVar[bool] = True
    """Whether its task is a cost matrix from the search, as against a budget's threshold."""
    _is_smooth: ClassVar[bool] = False
    """See `Objective.is_smooth`."""
    _takes_costs: ClassVar[bool] = False
    _takes_label_sets: ClassVar[bool] = False

    def __init__(
        self, function: Callable[[np.ndarray], float] | None = None, greater_is_better: bool = True
    ) -> None:
        if function is None and type(self).value is not Metric.value:
            return
        if not callable(function):
            raise TypeError(f"Metric takes a function of the confusion matrix, got {function!r}")
        check_takes_one(function, "the confusion matrix")
        self.function, self.greater_is_better = function, greater_is_better

    def __repr__(self) -> str:
        return f"{type(self).__name__}({getattr(vars(self).get('function'), '__name__', '')})"

    def __call__(self, confusion: Any) -> float:
        """Return the measure for `confusion[true class, decision]`, in counts or shares."""
        counts = np.asarray(as_numpy(confusion), np.float64)
        if counts.ndim != 2 or not (counts >= 0).all() or not 0 < counts.sum() < np.inf:
            raise ValueError(f"confusion must be a matrix of counts, got {confusion!r:.200}")
        if counts.shape[1] - len(counts) not in (0, self._further_decisions):
            raise ValueError(
                f"confusion must have a column for each class, got shape {counts.shape}"
            )
        with np.errstate(divide="ignore", invalid="ignore"):
            return float(self.value(counts / counts.sum()))

    def value(self, confusion: np.ndarray) -> float:
        """Return the measure for a matrix of shares."""
        return self.function(confusion)

    def gradient(self, confusion: np.ndarray) -> np.ndarray:
        """Return the derivative of `value`, up to a constant in each row."""
        here, slopes = self.value(confusion), np.empty(confusion.shape)
        for place in np.ndindex(confusion.shape):
            moved = confusion.copy()
            moved[place] += _STEP
            slopes[place] = (self.value(moved / (1 + _STEP)) - here) / _STEP
        return slopes

    def fit_task(
        self,
        probabilities: Any,
        labels: Any,
        sample_weight: Any = None,
        *,
        classes: Iterable[Hashable] | None = None,
    ) -> Task:
        """Return the task whose Bayes decision, `task.decide(probabilities)`, is best.

        The arguments are those of `DecisionRule.fit`. A rule does more than this task can: it
        corrects the probabilities, and breaks ties.
        """
        rows = HeldOut.read(probabilities, labels, sample_weight, classes)
        self._check(rows.names, rows.levels, rows.has_label_sets, has_costs=False)
        return self._task_for(rows.kept(sampled=self._is_searched))

    def _check(
        self, classes: np.ndarray, levels: list[Any] | None, has_label_sets: bool, has_costs: bool
    ) -> None:
        """Refuse what this metric cannot serve, before any long work."""
        if has_costs and not self._takes_costs:
            raise ValueError(
                f"costs per row cannot go with {self}: of the metrics, only Capacity takes them"
            )
        if has_label_sets and not self._takes_label_sets:
            raise ValueError(
                f"{self} needs one class in each row. Label sets have MacroF1 and MicroF1"
            )
        if not has_label_sets and self._is_searched and len(classes) > MAX_SIDE:
            raise ValueError(f"{self} serves at most {MAX_SIDE} classes, got {len(classes)}")
        self._order(classes, levels)

    def _order(self, classes: np.ndarray, levels: list[Any] | None) -> np.ndarray:
        """Return the places of the classes in the order that the confusion matrix must have."""
        # Two classes are one step apart, whichever comes first.
        if self.is_ordered and (len(classes) > 2 or levels or are_numbers(classes)):
            return level_order(classes, levels)
        return np.arange(len(classes))

    def _task_for(self, rows: HeldOut) -> Task:
        order, sign = self._order(rows.names, rows.levels), 1 if self.greater_is_better else -1
        objective = Objective(
            lambda confusion: sign * self.value(confusion),
            lambda confusion: sign * self.gradient(confusion),
            self.is_ordered,
            self._is_smooth,
        )
        with np.errstate(all="ignore"):
            costs = best_costs(rows.in_order(order), objective)
        places = np.argsort(order)
        return CostMatrix(costs[np.ix_(places, places)], rows.classes)
