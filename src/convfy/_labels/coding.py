"""What an estimator needs to know about its targets."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_array, check_consistent_length

from convfy._checks import read_weights
from convfy._labels.names import classes_by_place, distinct_classes, indices, places, with_markers
from convfy.tasks import NDCG, Defer, FBeta, LabelSetTask, Task
from convfy.tasks._label_sets import read_indicators


@dataclass(frozen=True, eq=False)
class Coding:
    """A task bound to some targets. This base passes labels and decisions through as they are."""

    task: Task
    size: int
    """The number of scores."""
    classes: np.ndarray
    """What the columns of `predict_proba` stand for."""
    decisions: np.ndarray
    """The values that a prediction can hold."""

    def encode(self, y: Any) -> np.ndarray:
        """Return the task's labels for the targets `y`."""
        return read_rows(y)

    def decode(self, decisions: np.ndarray) -> np.ndarray:
        """Return the predictions for the task's decisions."""
        return decisions

    def mean_label(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the weighted average of the label encodings."""
        scores = np.broadcast_to(0.0, (len(labels), self.size))
        return np.asarray(weights @ self.task._read_labels(labels, scores) / weights.sum())

    def by_class(self, values: np.ndarray) -> np.ndarray:
        """Put columns of scores or means in the order of `classes`."""
        return values

    def by_score(self, values: np.ndarray) -> np.ndarray:
        """Undo `by_class`."""
        return values

    def probabilities(self, mean: np.ndarray) -> np.ndarray:
        """Return `predict_proba`'s columns for the task's means."""
        return self.by_class(mean)

    def mean_of(self, classifier: Any, X: Any, **options: Any) -> np.ndarray:
        """Return any classifier's probabilities as the task's means, matching classes by name."""
        known = indices(classifier.classes_, self.classes, "the estimator", "the classes")
        probabilities = classifier.predict_proba(X, **options)
        mean = np.zeros((len(probabilities), self.size))
        mean[:, known] = probabilities
        return self.by_score(mean)

    def arrange(self, costs: Any) -> np.ndarray:
        """Put costs per row, whose axes follow the user's task, in the order of `task`."""
        raise ValueError(f"costs per row need a CostMatrix or the default task, got {self.task}")

    def loss(self, predicted: Any, y: Any, costs: Any = None) -> np.ndarray:
        """Return the task's loss of each prediction."""
        if costs is not None:
            self.arrange(costs)
        return np.asarray(self.task.loss(read_rows(predicted), self.encode(y)))

    def mean_loss(self, predicted: Any, y: Any, sample_weight: Any, costs: Any) -> float:
        """Return the weighted average of `loss`."""
        check_consistent_length(predicted, y, costs)
        weights = read_weights(sample_weight, len(predicted))
        return float(np.average(self.loss(predicted, y, costs), weights=weights))


def read_rows(y: Any, dtype: Any = "numeric") -> np.ndarray:
    """Return dense targets with any number of axes, refusing NaN."""
    y = y.toarray() if sparse.issparse(y) else y
    return np.asarray(check_array(y, dtype=dtype, ensure_2d=False, allow_nd=True, input_name="y"))


@dataclass(frozen=True, eq=False)
class SetCoding(Coding):
    """Label sets, in scikit-learn's indicator format."""

    task: LabelSetTask

    def encode(self, y: Any) -> np.ndarray:
        return np.asarray(read_indicators("y", read_rows(y)))

    def probabilities(self, mean: np.ndarray) -> np.ndarray:
        return np.asarray(self.task.label_marginals(mean))


@dataclass(frozen=True, eq=False)
class DeferCoding(Coding):
    """The true class and each expert's answer, all by name."""

    task: Defer

    def encode(self, y: Any) -> np.ndarray:
        return indices(read_rows(y, None), self.classes, "y", "the classes")

    def decode(self, decisions: np.ndarray) -> np.ndarray:
        return np.asarray(self.decisions[decisions])

    def loss(self, predicted: Any, y: Any, costs: Any = None) -> np.ndarray:
        if costs is not None:
            self.arrange(costs)
        # By name, since held-out rows may have a class that training lacked.
        y, rows = read_rows(y, None), np.arange(len(predicted))
        decisions = indices(predicted, self.decisions, "the prediction", "the decisions")
        expert = np.maximum(decisions - len(self.classes) + 1, 0)
        right = np.where(
            expert > 0, y[rows, expert] == y[:, 0], places(y[:, 0], self.classes) == decisions
        )
        return np.asarray(1.0 - right + np.array([0, *self.task.fees])[expert])


def match_experts(task: Defer, found: np.ndarray) -> Coding:
    """Match deferral with the sorted classes `found`."""
    classes = found if task.n_classes is None else classes_by_place(found, task.n_classes)
    decisions = with_markers(classes, [f"expert {index}" for index in range(len(task.fees))])
    return DeferCoding(Defer(task.fees, len(classes)), len(decisions), classes, decisions)


def bind_rows(task: Task, y: Any) -> Coding:
    """Match a task whose labels are not single classes with the targets `y`."""
    y = read_rows(y, None)
    if isinstance(task, LabelSetTask | NDCG | Defer) and y.ndim != 2:
        raise ValueError(f"y must be a matrix with a row of labels for {task}, got shape {y.shape}")
    if isinstance(task, Defer):
        return match_experts(task, distinct_classes(y))
    if isinstance(task, FBeta) and task.max_labels is None:
        task = replace(task, max_labels=max(1, int(read_indicators("y", y).sum(axis=1).max())))
    size = task.count_scores(y)
    task.check_size(size)
    if isinstance(task, LabelSetTask):
        return SetCoding(task, size, np.arange(y.shape[1]), np.arange(2))
    return Coding(task, size, np.arange(size), np.arange(size))
