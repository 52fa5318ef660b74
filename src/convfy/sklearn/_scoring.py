"""Scoring any classifier by a task's loss."""

import warnings
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.feature_selection import RFE
from sklearn.metrics import multilabel_confusion_matrix
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest
from sklearn.utils.validation import check_consistent_length

from convfy._checks import read_weights
from convfy._labels import Coding, bind
from convfy._labels.classes import match_classes
from convfy._labels.coding import has_label_sets, match_class_rows
from convfy._labels.cost_columns import TaskOrCosts, cost_function_of, costs_from, is_cost_function
from convfy._labels.names import indices, name_array, ordered_categories, places, read_column
from convfy.metrics import Metric
from convfy.metrics._cutoffs import Budget
from convfy.metrics._held_out import effective_count
from convfy.metrics._search import confusion_of
from convfy.tasks import SingleLabelTask, ZeroOne


def metric_score(
    metric: Metric, model: Any, predicted: Any, y: Any, weights: Any, costs: Any = None
) -> float:
    """Return the metric of a classifier's predictions, negated if lower is better.

    A budget loses a penalty if it is broken. `model` may be None.
    """
    check_consistent_length(predicted, y)
    weights = read_weights(weights, np.shape(y)[0])
    if has_label_sets(y):
        metric._check(np.arange(np.shape(y)[1]), None, True, costs is not None)
        return metric(multilabel_confusion_matrix(y, predicted, sample_weight=weights))
    levels = ordered_categories(y) or _levels_of(model)
    y, predicted = read_column(y), np.asarray(predicted)
    # Held-out rows may have a class that training lacked.
    known = np.unique(predicted if model is None else model.classes_)
    classes = np.sort(name_array([*known.tolist(), *np.unique(y[places(y, known) < 0]).tolist()]))
    metric._check(classes, levels, False, costs is not None)
    ordered = classes[metric._order(classes, levels)]
    if metric._further_decisions:
        decisions = places(predicted, ordered)
        decisions[decisions < 0] = len(classes)  # any other value rejects
    else:
        decisions = indices(predicted, ordered, "the prediction", "the classes")
    shape = len(classes), len(classes) + metric._further_decisions
    confusion = confusion_of(places(y, ordered), decisions, shape, weights)
    score, unit = metric(confusion) * (1 if metric.greater_is_better else -1), 1.0
    if not isinstance(metric, Budget):
        return score
    if costs is not None:
        by_decision = np.asarray(costs)[np.arange(len(y)), places(y, classes)]
        score = -np.average(
            by_decision[np.arange(len(y)), places(predicted, classes)], weights=weights
        )
        unit = np.average(np.ptp(by_decision, axis=1), weights=weights)
    penalty = metric._penalty(confusion, effective_count(weights))
    if penalty > 1 and getattr(model, "task", None) == metric:
        warnings.warn(
            f"this model was fitted for {metric}, but reaches {metric.spent(confusion):.1%} on "
            "these rows. They may differ from those of its fit. If rows come in groups, such as "
            "customers, its own fit needs groups= too: in a search, enable metadata routing",
            stacklevel=3,
        )
    return float(score - unit * penalty)


def _levels_of(model: Any) -> list[Any] | None:
    """Return the order of the classes that a model was fitted with, if it had one."""
    task = getattr(model, "task_", None)
    is_ordered = isinstance(task, SingleLabelTask) and task._is_ordered
    levels = task.class_names if task and is_ordered else getattr(model, "_levels", None)
    return levels and list(levels)


class TaskScorer:
    """What `task_scorer` returns."""

    class_prior: Any = None  # older pickles lack it

    def __init__(self, task: Any, class_prior: Any = None) -> None:
        self.task, self.class_prior = ZeroOne() if task is None else task, class_prior
        self._requests: dict[str, bool | str | None] = {"sample_weight": None, "costs": True}

    def __call__(
        self, estimator: Any, X: Any, y: Any, sample_weight: Any = None, costs: Any = None
    ) -> float:
        final = _final_estimator(estimator)
        classes = getattr(final, "classes_", None)
        if costs is None and (function := cost_function_of(self.task)):
            costs = costs_from(function, X, np.unique(y if classes is None else classes))
        takes_costs = getattr(final, "has_row_costs_", False) and not cost_function_of(final.task)
        predicted = (
            _predict_with_costs(estimator, X, costs) if takes_costs else estimator.predict(X)
        )
        has_classes = isinstance(self.task, SingleLabelTask | Metric) or is_cost_function(self.task)
        if classes is None and (has_classes or self.task._extra_decisions()):
            raise TypeError(f"{self} needs a fitted classifier, with classes_, got {final!r}")
        return self._scored(final, predicted, y, sample_weight, costs)

    def _scored(self, model: Any, predicted: Any, y: Any, weights: Any, costs: Any) -> float:
        if self.class_prior is not None:
            classes = np.unique(y if model is None else model.classes_)
            weights = match_classes(ZeroOne(), classes, None, None, None).weights(
                y, weights, self.class_prior
            )
        if isinstance(self.task, Metric):
            return metric_score(self.task, model, predicted, y, weights, costs)
        return -self._coding(model, predicted, y, costs).mean_loss(predicted, y, weights, costs)

    def _coding(self, model: Any, predicted: Any, y: Any, costs: Any) -> Coding:
        task = ZeroOne() if is_cost_function(self.task) else self.task
        own = getattr(model, "task_", None)
        if not (isinstance(task, SingleLabelTask) or task._extra_decisions()):
            return bind(task, y)
        classes = np.union1d(y, predicted) if model is None else np.unique(model.classes_)
        if not isinstance(task, SingleLabelTask):
            return match_class_rows(task, classes)
        rejects = isinstance(own, SingleLabelTask) and own._extra_decisions()
        marker = model.decisions_[-1] if rejects else None
        n_decisions = None if costs is None else np.shape(costs)[-1]
        levels = ordered_categories(y) or _levels_of(model)
        return match_classes(task, classes, levels, marker, n_decisions)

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
        if cost_function_of(self.task):
            raise TypeError("this tool gives its scorer no X, so the costs cannot be a function")
        return -self._scored(None, predicted, y, sample_weight, costs)

    def _accept_sample_weight(self) -> bool:
        # Searches ask this when metadata routing is off.
        return True


def task_scorer(task: TaskOrCosts | Metric = None, *, class_prior: Any = None) -> TaskScorer:
    """Return a scorer that gives minus the mean loss of `task`, for `scoring=`.

    It scores any fitted classifier whose predictions name the task's decisions. `task` may be a
    function from X to costs per row, or a metric, which is negated if lower is better. A broken
    budget loses a penalty. With `class_prior`, the rows are weighed to those shares.
    """
    return TaskScorer(task, class_prior)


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
