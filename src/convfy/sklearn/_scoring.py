"""Scoring any classifier by a task's loss."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn.feature_selection import RFE
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest
from sklearn.utils.validation import check_consistent_length

from convfy._checks import read_weights
from convfy._labels import Coding, bind
from convfy._labels.classes import match_classes
from convfy._labels.coding import match_class_rows
from convfy._labels.cost_columns import TaskOrCosts, costs_from, is_cost_function
from convfy._labels.names import (
    are_numbers,
    indices,
    name_array,
    ordered_categories,
    places,
    read_column,
)
from convfy.metrics import Metric
from convfy.metrics._base import confusion_of
from convfy.metrics._budgets import Budget
from convfy.tasks import SingleLabelTask, ZeroOne


def metric_score(metric: Metric, coding: Coding, predicted: Any, y: Any, weights: Any) -> float:
    """Return the metric of predictions, negated if lower is better."""
    y, classes = read_column(y), coding.by_score(coding.classes)
    check_consistent_length(predicted, y)
    # Held-out rows may have a class that training lacked.
    classes = name_array([*classes.tolist(), *np.unique(y[places(y, classes) < 0]).tolist()])
    classes = np.sort(classes) if len(classes) > coding.size and are_numbers(classes) else classes
    decisions = places(np.asarray(predicted), classes)
    shape = len(classes), len(classes) + isinstance(metric, Budget)
    decisions = np.where(decisions < 0, len(classes), decisions)
    if not isinstance(metric, Budget):
        decisions = indices(predicted, classes, "the prediction", "the classes")
    confusion = confusion_of(places(y, classes), decisions, shape, read_weights(weights, len(y)))
    return metric(confusion) if metric.greater_is_better else -metric(confusion)


class TaskScorer:
    """What `task_scorer` returns."""

    def __init__(self, task: Any) -> None:
        self.task = ZeroOne() if task is None else task
        self._requests: dict[str, bool | str | None] = {"sample_weight": None, "costs": True}

    def __call__(
        self, estimator: Any, X: Any, y: Any, sample_weight: Any = None, costs: Any = None
    ) -> float:
        final = _final_estimator(estimator)
        classes = getattr(final, "classes_", None)
        if is_cost_function(self.task) and costs is None:
            costs = costs_from(self.task, X, np.unique(y if classes is None else classes))
        takes_costs = getattr(final, "has_row_costs_", False) and not is_cost_function(final.task)
        predicted = (
            _predict_with_costs(estimator, X, costs) if takes_costs else estimator.predict(X)
        )
        coding = self._coding(classes, y, costs, final)
        if isinstance(self.task, Metric):
            return metric_score(self.task, coding, predicted, y, sample_weight)
        return -coding.mean_loss(predicted, y, sample_weight, costs)

    def _coding(self, classes: Any, y: Any, costs: Any, estimator: Any = None) -> Coding:
        task, own = self.task, getattr(estimator, "task_", None)
        task = ZeroOne() if is_cost_function(task) else task
        task = task._task_with_same_order() if isinstance(task, Metric) else task
        if not (isinstance(task, SingleLabelTask) or task._extra_decisions()):
            return bind(task, y)
        if classes is None:
            raise TypeError(f"{self} needs a fitted classifier, with classes_, got {estimator!r}")
        if not isinstance(task, SingleLabelTask):
            return match_class_rows(task, np.unique(classes))
        levels, marker = ordered_categories(y), None
        if isinstance(own, SingleLabelTask) and own._is_ordered:
            levels = levels or list(own.class_names or ())
        if isinstance(own, SingleLabelTask) and own._extra_decisions():
            marker = estimator.decisions_[-1]
        n_decisions = None if costs is None else np.shape(costs)[-1]
        return match_classes(task, np.unique(classes), levels, marker, n_decisions)

    def set_score_request(self, **requests: bool | str | None) -> Self:
        """Say whether metadata routing passes `sample_weight`, and `costs`, to this scorer."""
        if unknown := requests.keys() - self._requests.keys():
            raise TypeError(f"the scorer takes sample_weight and costs, got {sorted(unknown)}")
        self._requests |= requests
        return self

    def get_metadata_routing(self) -> Any:
        routing = MetadataRequest(owner=repr(self))
        for name, request in self._requests.items():
            routing.score.add_request(param=name, alias=request)
        return routing

    def __repr__(self) -> str:
        return f"task_scorer({self.task!r})"

    # scikit-learn reads the four private names below from a scorer, and has no public ones for
    # them. TunedThresholdClassifierCV builds its own scorer from the first three.
    _sign: ClassVar = -1
    _kwargs: ClassVar[dict[str, Any]] = {}

    def _score_func(
        self, y: Any, predicted: Any, sample_weight: Any = None, costs: Any = None
    ) -> float:
        if is_cost_function(self.task):
            raise TypeError("this tool gives its scorer no X, so the costs cannot be a function")
        coding = self._coding(np.union1d(y, predicted), y, costs)
        if isinstance(self.task, Metric):
            return -metric_score(self.task, coding, predicted, y, sample_weight)
        return coding.mean_loss(predicted, y, sample_weight, costs)

    def _accept_sample_weight(self) -> bool:
        # Searches ask this when metadata routing is off.
        return True


def task_scorer(task: TaskOrCosts | Metric = None) -> TaskScorer:
    """Return a scorer that gives minus the mean loss of `task`, for `scoring=`.

    It scores any fitted classifier whose predictions name the task's decisions. `task` may be a
    function from X to costs per row, or a metric, which is negated if lower is better.
    """
    return TaskScorer(task)


def _final_estimator(estimator: Any) -> Any:
    if isinstance(estimator, Pipeline):
        return _final_estimator(estimator[-1])
    if isinstance(estimator, RFE):
        return _final_estimator(estimator.estimator_)
    if hasattr(estimator, "best_estimator_"):
        return _final_estimator(estimator.best_estimator_)
    return estimator


def _predict_with_costs(estimator: Any, X: Any, costs: Any) -> Any:
    """Predict past any search, whose own `predict` takes no costs."""
    if hasattr(estimator, "best_estimator_"):
        return _predict_with_costs(estimator.best_estimator_, X, costs)
    if isinstance(estimator, Pipeline) and estimator[-1] is not _final_estimator(estimator):
        X = estimator[:-1].transform(X) if len(estimator) > 1 else X
        return _predict_with_costs(estimator[-1], X, costs)
    return estimator.predict(X, costs=costs)
