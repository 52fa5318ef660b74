"""Scoring any classifier by a task's loss."""

from typing import Any, Self

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest
from sklearn.utils.validation import check_consistent_length

from convfy.labels import Coding, bind
from convfy.tasks import Defer, Ordinal, Reject, SingleLabelTask, Task, ZeroOne


def mean_loss(coding: Coding, predicted: Any, y: Any, sample_weight: Any, costs: Any) -> float:
    """Return the average of the task's loss over predictions."""
    check_consistent_length(predicted, y, sample_weight, costs)
    return float(np.average(coding.loss(predicted, y, costs), weights=sample_weight))


class TaskScorer:
    """What `task_scorer` returns."""

    def __init__(self, task: Task | None) -> None:
        self.task = ZeroOne() if task is None else task
        self._requests: dict[str, bool | str | None] = {"sample_weight": None, "costs": True}

    def __call__(
        self, estimator: Any, X: Any, y: Any, sample_weight: Any = None, costs: Any = None
    ) -> float:
        final = _final_estimator(estimator)
        passed = {"costs": costs} if getattr(final, "has_row_costs_", False) else {}
        predicted = estimator.predict(X, **passed)
        return -mean_loss(self._coding(final, y, costs), predicted, y, sample_weight, costs)

    def _coding(self, estimator: Any, y: Any, costs: Any) -> Coding:
        task, own = self.task, getattr(estimator, "task_", None)
        if isinstance(task, Defer):
            return bind(task, np.tile(estimator.classes_[:, None], 1 + len(task.fees)))
        if not isinstance(task, SingleLabelTask):
            return bind(task, y)
        if isinstance(task, Ordinal) and task.levels is None:
            if getattr(getattr(y, "dtype", None), "ordered", False):
                return bind(task, y)
            if isinstance(own, Ordinal):
                task = Ordinal(task.error, own.levels, task.quantile)
        marker = estimator.decisions_[-1] if isinstance(own, Reject) else None
        return bind(
            task, estimator.classes_, marker, None if costs is None else np.shape(costs)[-1]
        )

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

    def _accept_sample_weight(self) -> bool:
        # scikit-learn's searches ask this when metadata routing is off.
        return True

    def __repr__(self) -> str:
        return f"task_scorer({self.task!r})"


def task_scorer(task: Task | None = None) -> TaskScorer:
    """Return a scorer that gives minus the mean loss of `task`, for `scoring=`.

    It scores any fitted classifier whose predictions name the task's decisions.
    """
    return TaskScorer(task)


def _final_estimator(estimator: Any) -> Any:
    if isinstance(estimator, Pipeline):
        return _final_estimator(estimator[-1])
    if hasattr(estimator, "best_estimator_"):
        return _final_estimator(estimator.best_estimator_)
    return estimator
