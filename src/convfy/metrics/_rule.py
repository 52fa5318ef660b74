"""`DecisionRule`."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from convfy._arrays import backend_of
from convfy._arrays.types import SameArray
from convfy._labels.cost_columns import TaskOrCosts, cost_function_of, costs_from, is_cost_function
from convfy._labels.names import indices, level_order, name_array, shown, with_markers
from convfy._labels.priors import read_prior, weights_for_prior
from convfy.loss import check_row_costs
from convfy.metrics._base import Metric
from convfy.metrics._correction import Correction, LabelCorrections, fit_biases, fit_correction
from convfy.metrics._cutoffs import Budget, Cutoff
from convfy.metrics._hashing import hash_rows
from convfy.metrics._held_out import HeldOut, as_numpy, read_probabilities
from convfy.metrics._ranking import keys_of, moved_threshold
from convfy.tasks import Hamming, LabelSetTask, SingleLabelTask, Task, ZeroOne
from convfy.tasks._base import IGNORED_LABEL
from convfy.tasks._names import column_names, in_order_of
from convfy.tasks._row_costs import RowTables, read_row_costs


class DecisionRule(BaseEstimator):  # type: ignore[misc]
    """Learns from held-out probabilities of any model how to decide for a task or a metric.

    It first corrects the probabilities where the labels show a clear need, as they do after class
    weights, resampling or overfitting. Probabilities are arrays, tables or tensors, with the
    classes on the last axis and any batch axes in front.

    Args:
        goal: a task with one class in each row, `Hamming`, `PrecisionAtK`, a `Metric`, or a
            function from `features` to costs per row. By default it is `ZeroOne()`.
        class_prior: each class's share in the population, in sorted order or by name, if the
            held-out rows were resampled.
        calibrate: False takes the probabilities as they are, apart from `class_prior`.

    Attributes:
        task_: the task that it decides for. For a metric, this is the one that was found.
        classes_: the columns' names, or None if the labels were their indices.
        correction_: the biases, temperature and floor that correct the probabilities, or None. For
            label sets there is one for each label.
        reached_: for a budget, its figures on the held-out rows.

    >>> from convfy.metrics import Coverage
    >>> probabilities = [[0.9, 0.1], [0.6, 0.4], [0.2, 0.8], [0.45, 0.55]]
    >>> rule = DecisionRule(Coverage(0.5)).fit(probabilities, ["a", "b", "b", "a"])
    >>> rule.predict(probabilities).tolist()
    ['a', 'reject', 'b', 'reject']
    >>> rule.reached_
    {'coverage': 0.5, 'error': 0.0}
    """

    task_: Task
    classes_: np.ndarray | None = None
    correction_: Correction | LabelCorrections | None = None
    reached_: dict[str, float] | None = None
    _cutoff: Cutoff | None = None
    _order: Any = slice(None)
    """The columns in the order of `task_`."""
    _columns: tuple[Hashable, ...] | None = None
    _needs_costs = _has_label_sets = False

    def __init__(
        self, goal: TaskOrCosts | Metric = None, *, class_prior: Any = None, calibrate: bool = True
    ) -> None:
        self.goal = goal
        self.class_prior = class_prior
        self.calibrate = calibrate

    def fit(
        self,
        probabilities: Any,
        labels: Any,
        sample_weight: Any = None,
        *,
        classes: Iterable[Hashable] | None = None,
        costs: Any = None,
        features: Any = None,
    ) -> Self:
        """Fit the rule to rows that the model was not trained on.

        Args:
            probabilities: the model's, as (rows, ..., classes).
            labels: column indices or names, where -100 is ignored. Labels of the probabilities'
                own shape are label sets.
            sample_weight: a weight for each label. Its unit does not matter.
            classes: the columns' names. By default they are a table's own, or the sorted labels.
            costs: a matrix for each row, as [..., true class, decision]. `predict` then needs them.
            features: what the model saw. A budget breaks ties by their hash, and `CostColumns`
                reads its costs there.
        """
        if self.calibrate not in (True, False):
            raise ValueError(f"calibrate must be True or False, got {self.calibrate!r}")
        columns = column_names(probabilities)
        if classes is None and columns is None:
            classes = _columns_of_task(self.goal, labels)
        rows = HeldOut.read(probabilities, labels, sample_weight, classes)
        costs = self._read_costs(costs, features, np.shape(probabilities), rows.names)
        is_hashed = isinstance(self.goal, Budget) and features is not None
        hashes = hash_rows(features, len(rows)) if is_hashed else None
        self._fit(replace(rows, costs=costs, hashes=hashes))
        self._columns = rows.classes if columns is None else tuple(columns)
        return self

    def _fit(self, rows: HeldOut, may_sharpen: bool = True) -> Self:
        for name in vars(self).keys() - self.get_params(deep=False).keys():
            delattr(self, name)  # what an earlier fit left
        goal = self._checked_goal(rows)
        is_searched = isinstance(goal, Metric) and goal._is_searched
        if self.calibrate and is_searched:
            # The search's powers do a temperature's work, and a floor would hide rare classes.
            self.correction_ = fit_biases(rows.kept())
        elif self.calibrate:
            self.correction_ = fit_correction(rows.kept(), may_sharpen)
        if self.class_prior is not None:
            rows = self._in_population(rows)
        if isinstance(goal, Metric):
            self._fit_metric(goal, rows.kept(sampled=is_searched))
        else:
            self.task_ = goal
        self.classes_ = None if rows.classes is None else rows.names
        self._columns, self._size = rows.classes, rows.size
        self._has_label_sets, self._needs_costs = rows.has_label_sets, rows.costs is not None
        return self

    def _fit_metric(self, metric: Metric, rows: HeldOut) -> None:
        rows = replace(rows, probabilities=self._corrected(rows.probabilities))
        if not isinstance(metric, Budget):
            self.task_ = metric._task_for(rows)
            return
        self._cutoff = metric._cutoff(rows)
        self.task_ = metric._task_at(self._cutoff, rows)
        self.reached_ = self._cutoff.reached(rows)

    def _read_costs(
        self,
        costs: Any,
        features: Any,
        shape: tuple[int, ...],
        classes: np.ndarray,
        is_fitted: bool = False,
    ) -> np.ndarray | None:
        """Return the caller's or the goal's matrix for each row, in the order of the columns."""
        if function := cost_function_of(self.goal):
            if costs is not None or features is None:
                raise ValueError(
                    "the goal reads its costs from a table: pass that as features=, and no costs="
                )
            places = np.argsort(np.argsort(classes))
            costs = costs_from(function, features, np.sort(classes), is_fitted)[:, places]
            costs = costs[..., places] if costs.shape[-1] == len(places) else costs
        if costs is None:
            return None
        costs = np.asarray(as_numpy(costs), np.float64)
        if costs.shape[:-1] != tuple(shape) or not np.isfinite(costs).all():
            raise ValueError(
                f"costs must be finite, with a matrix [true class, decision] for each row of the "
                f"probabilities of shape {tuple(shape)}, got shape {costs.shape}"
            )
        return np.asarray(costs.reshape(-1, *costs.shape[-2:]))

    def _checked_goal(self, rows: HeldOut) -> Task | Metric:
        """Return the goal for these rows, and set the order of a task's classes."""
        if isinstance(self.goal, Metric):
            self.goal._check(rows.names, rows.levels, rows.has_label_sets, rows.costs is not None)
            return self.goal
        if self.goal is None or is_cost_function(self.goal):
            return Hamming() if rows.has_label_sets else ZeroOne()
        task = self.goal
        if isinstance(task, SingleLabelTask) and rows.classes is not None:
            task = task._for_labels(rows.names)
        check_goal(task, rows.has_label_sets, rows.size)
        assert isinstance(task, Task)
        if rows.classes is not None and task.class_names:
            names = name_array(task.class_names)
            self._order = indices(names, rows.names, "the task", "the columns")
        elif rows.classes is not None and isinstance(task, SingleLabelTask) and task._is_ordered:
            self._order = level_order(rows.names, rows.levels)
            return task._for_classes(rows.names[self._order])
        return task

    def _in_population(self, rows: HeldOut) -> HeldOut:
        """Add the shift from the rows' shares to `class_prior`, and weigh the rows to that."""
        if rows.has_label_sets:
            raise ValueError("class_prior needs one class in each row, not label sets")
        prior = read_prior(self.class_prior, rows.names)
        shares = np.bincount(rows.labels, rows.weights, rows.size) / rows.weights.sum()
        if (is_missing := (shares == 0) & (prior * len(rows) > 1)).any():
            raise ValueError(f"class_prior needs rows of {shown(rows.names[is_missing])} too")
        # A class too rare to have rows was not thinned out.
        ratios = prior / np.where(shares > 0, shares, np.nan)
        ratios = np.nan_to_num(ratios, nan=np.nanmin(ratios))
        correction = self.correction_ or Correction(np.zeros(rows.size))
        assert isinstance(correction, Correction)
        self.correction_ = correction._replace(biases=correction.biases + np.log(ratios))
        return replace(rows, weights=weights_for_prior(prior, rows.labels, rows.weights))

    def _carry_over(self, held_out: HeldOut, seen: HeldOut, final: HeldOut) -> None:
        """Move a budget's threshold to the model of all rows; see `moved_threshold`."""
        assert self._cutoff is not None
        parts = []
        for rows in (held_out, seen, final):
            priorities = self._cutoff.priorities(self._corrected(rows.probabilities), rows.costs)
            weights = rows.weights
            if self.class_prior is not None:
                prior = read_prior(self.class_prior, rows.names)
                weights = weights_for_prior(prior, rows.labels, weights)
            parts.append((keys_of(priorities, rows.hashes), weights))
        self._cutoff = self._cutoff.moved(*moved_threshold(self._cutoff.threshold, *parts))
        self.task_ = self._cutoff.budget._task_at(self._cutoff, held_out)

    def predict_proba(self, probabilities: Any) -> Any:
        """Return the corrected probabilities, in the order of `classes_`."""
        return _like(probabilities, self._corrected(self._read(probabilities)))

    def predict(self, probabilities: Any, *, costs: Any = None, features: Any = None) -> Any:
        """Return the decision for each row: by name if the labels had names, else as `task_`'s.

        `costs` and `features` are as in `fit`.
        """
        values = self._read(probabilities)
        classes = np.arange(self._size) if self.classes_ is None else self.classes_
        costs = self._read_costs(costs, features, values.shape, classes, is_fitted=True)
        decisions = self._decide(values.reshape(-1, self._size), costs, features)
        decisions = decisions.reshape(*values.shape[:-1], *decisions.shape[1:])
        if self.classes_ is None:
            return _like(probabilities, decisions)
        return self._decision_names(costs)[decisions]

    def _decision_names(self, costs: SameArray) -> np.ndarray:
        """Return what `predict` gives for each of the task's decisions."""
        task = self.task_
        if not isinstance(task, SingleLabelTask):
            return np.arange(2)
        count = task.count_decisions(self._size) if costs is None else costs.shape[-1]
        if self.classes_ is None:
            return np.arange(count or self._size)
        if task.decision_names is not None:
            return name_array(task.decision_names)
        names = with_markers(self.classes_[self._order], task._extra_decisions())
        return names if count in (None, len(names)) else np.arange(count or 0)

    def _read(self, probabilities: Any) -> np.ndarray:
        check_is_fitted(self, "_size")
        if self._columns is not None:
            probabilities = in_order_of(self._columns, probabilities, "probabilities", True)
        values = np.asarray(as_numpy(probabilities), np.float64)
        if values.shape[-1:] != (self._size,):
            raise ValueError(
                f"probabilities must have shape (..., {self._size}), got {values.shape}"
            )
        read_probabilities(values, Hamming() if self._has_label_sets else ZeroOne())
        return values

    def _corrected(self, probabilities: np.ndarray) -> np.ndarray:
        return (
            probabilities if self.correction_ is None else self.correction_.applied(probabilities)
        )

    def _decide(self, probabilities: SameArray, costs: SameArray, features: Any) -> SameArray:
        """Return the task's own decisions for (rows, classes) probabilities."""
        if costs is None and self._needs_costs:
            raise ValueError("this rule was fitted with costs per row, so it needs costs=")
        if costs is not None and isinstance(self.goal, Metric) and not self._needs_costs:
            raise ValueError(f"{self.goal} was fitted without costs per row, so it takes no costs=")
        mean = self._corrected(probabilities)
        if self._cutoff is not None:
            return self._cutoff.decide(mean, costs, features)
        if costs is None:
            return self.task_.decide(mean[:, self._order])
        check_row_costs(self.task_, costs.shape, mean.shape)
        task = RowTables(costs.shape[-1], read_row_costs(costs).table)
        return task.best_decision(ZeroOne()._read_mean(mean[:, self._order], "probabilities"))


def check_goal(goal: Any, has_label_sets: bool, size: int | None = None) -> None:
    """Raise unless `goal` is a task whose decisions follow from a classifier's probabilities."""
    if not isinstance(goal, LabelSetTask if has_label_sets else SingleLabelTask):
        kind = (
            "label sets, such as Hamming()"
            if has_label_sets
            else "one class in each row, such as CostMatrix(costs)"
        )
        raise TypeError(f"these labels need a Metric, or a task with {kind}, got {goal!r:.200}")
    if (
        isinstance(goal, LabelSetTask)
        and type(goal).label_marginals is not LabelSetTask.label_marginals
    ):
        raise TypeError(f"{goal} needs more than each label's probability: train for it instead")
    if size is not None:
        goal.check_size(size)


def _columns_of_task(goal: Any, labels: Any) -> list[Any] | None:
    """Return the names of a task's classes, if the labels are those and their order is plain."""
    names = list(getattr(goal, "class_names", None) or ())
    if not names or not set(as_numpy(labels).ravel().tolist()) <= {*names, IGNORED_LABEL}:
        return None
    if names != sorted(names):
        raise ValueError(
            f"the columns may be in the task's order, {shown(name_array(names))}, or sorted, as "
            "scikit-learn's are: say which, with classes=[...]"
        )
    return names


def _like(given: Any, result: np.ndarray) -> Any:
    """Return `result` in the array library of `given`, and on its device."""
    return backend_of(given).asarray(result, given)
