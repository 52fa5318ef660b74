"""`Metric`."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, ClassVar

import numpy as np

from convfy._checks import check_takes_one
from convfy._labels.names import are_numbers, indices, name_array, ordered_categories, shown
from convfy.metrics._held_out import HeldOut
from convfy.metrics._search import best_costs
from convfy.tasks import CostMatrix, Ordinal, SingleLabelTask, ZeroOne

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
        counts = np.asarray(confusion, np.float64)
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
    ) -> SingleLabelTask:
        """Return the task whose Bayes decision, `task.decide(probabilities)`, is best.

        Args:
            probabilities: a model's, as (rows, classes), for rows that it was not trained on.
            labels: those rows' classes, as column indices or by name.
            sample_weight: a weight for each row. Its unit does not matter.
            classes: the columns' names. By default they are a table's own, or the sorted labels.
        """
        rows = HeldOut.read(probabilities, labels, sample_weight, classes)
        if self.is_ordered and rows.classes is not None:
            return self._task_in_order(rows, ordered_categories(labels))
        return self._task_for(rows)

    def _task_with_same_order(self) -> SingleLabelTask:
        """Return a task that puts the classes in the order that this metric needs."""
        return Ordinal("squared") if self.is_ordered else ZeroOne()

    def _task_in_order(self, rows: HeldOut, levels: list[Any] | None) -> CostMatrix:
        """Fit with the columns in the levels' order, and return a task in their own."""
        assert rows.classes is not None
        names = name_array(rows.classes)
        if levels is None and not are_numbers(names):
            raise ValueError(
                f"the order of {shown(names)} is unknown: make labels an ordered Categorical"
            )
        ranks = (
            names if levels is None else indices(names, name_array(levels), "classes", "the levels")
        )
        order = np.argsort(ranks)
        places = np.argsort(order)
        task = self._task_for(
            HeldOut(rows.probabilities[:, order], places[rows.labels], rows.weights, None)
        )
        assert isinstance(task, CostMatrix)
        return CostMatrix(task.costs[np.ix_(places, places)], rows.classes)

    def _task_for(self, rows: HeldOut) -> SingleLabelTask:
        sign = 1 if self.greater_is_better else -1
        with np.errstate(all="ignore"):
            costs = best_costs(
                rows,
                lambda confusion: sign * self.value(confusion),
                lambda confusion: sign * self.gradient(confusion),
                self.is_ordered,
            )
        return CostMatrix(costs, rows.classes)


def confusion_of(
    labels: np.ndarray, decisions: np.ndarray, shape: tuple[int, int], weights: Any = None
) -> np.ndarray:
    """Return the weight of each pair of a class index and a decision index."""
    return np.bincount(labels * shape[1] + decisions, weights, shape[0] * shape[1]).reshape(shape)
