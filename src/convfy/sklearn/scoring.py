"""Scoring any classifier by a task's loss."""

from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest
from sklearn.utils.validation import check_consistent_length, column_or_1d

from convfy.labels import Names, bind_names
from convfy.tasks import Reject, Task


def mean_loss(names: Names, decisions: Any, y: Any, sample_weight: Any) -> float:
    """Return the average of the task's loss over named decisions and labels."""
    check_consistent_length(decisions, y, sample_weight)
    return float(np.average(names.loss(decisions, column_or_1d(y)), weights=sample_weight))


class TaskScorer:
    """What `task_scorer` returns."""

    def __init__(self, task: Task | None) -> None:
        self.task = task
        self._weight_request: bool | str | None = None

    def __call__(self, estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
        final = _final_estimator(estimator)
        rejects = isinstance(getattr(final, "task_", None), Reject)
        names = bind_names(self.task, final.classes_, final.decisions_[-1] if rejects else None)
        return -mean_loss(names, estimator.predict(X), y, sample_weight)

    def set_score_request(self, *, sample_weight: bool | str | None) -> "TaskScorer":
        """Say whether metadata routing passes `sample_weight` to this scorer."""
        self._weight_request = sample_weight
        return self

    def get_metadata_routing(self) -> Any:
        request = MetadataRequest(owner=repr(self))
        request.score.add_request(param="sample_weight", alias=self._weight_request)
        return request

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
