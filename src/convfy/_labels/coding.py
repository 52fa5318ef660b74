"""How an estimator translates between a user's targets and a task's labels."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_array, check_consistent_length

from convfy._checks import read_weights
from convfy._dask import gathered
from convfy._labels.names import (
    classes_by_place,
    distinct_classes,
    indices,
    name_array,
    places,
    with_markers,
)
from convfy.entropies import Shannon
from convfy.tasks import LabelSetTask, Task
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

    @property
    def decision_shape(self) -> tuple[int, ...]:
        """The shape of one row's prediction."""
        mean = self.task.domain(self.size).conjugate(Shannon(), np.zeros(self.size))[1]
        return tuple(self.task.decide(mean).shape)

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

    def mean_of(self, classifier: Any, X: Any, classes: Any = None, **options: Any) -> np.ndarray:
        """Return any classifier's probabilities as the task's means, matching classes by name.

        `classes` takes the place of the classifier's own names.
        """
        classes = classifier.classes_ if classes is None else classes
        known = indices(classes, self.classes, "the estimator", "the classes")
        probabilities = gathered(partial(classifier.predict_proba, **options), X)
        mean = np.zeros((len(probabilities), self.size))
        mean[:, known] = probabilities
        return self.by_score(mean)

    def arrange(self, costs: Any) -> np.ndarray:
        """Put costs per row, whose axes follow the user's task, in the order of `task`."""
        raise ValueError(f"costs per row need a CostMatrix or the default task, got {self.task}")

    def weights(self, y: Any, sample_weight: Any, class_prior: Any) -> np.ndarray:
        """Return each row's weight, such that the classes have the shares of any `class_prior`."""
        if class_prior is not None:
            raise ValueError(f"class_prior needs one class in each row, not {self.task}")
        return read_weights(sample_weight, np.shape(y)[0])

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


def has_label_sets(y: Any) -> bool:
    """Tell targets with several columns from those with one."""
    return np.ndim(y) == 2 and np.shape(y)[1] > 1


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

    def mean_of(self, classifier: Any, X: Any, classes: Any = None, **options: Any) -> np.ndarray:
        parts = classifier.predict_proba(X, **options)
        if isinstance(parts, list):  # a table for each label, which may know only one of 0 and 1
            parts = np.transpose(
                [it @ known for it, known in zip(parts, classifier.classes_, strict=True)]
            )
        return np.asarray(parts, np.float64)


@dataclass(frozen=True, eq=False)
class DeferCoding(Coding):
    """Rows of classes by name, such as the true one and each expert's answer."""

    def encode(self, y: Any) -> np.ndarray:
        return indices(read_rows(y, None), self.classes, "y", "the classes")

    def decode(self, decisions: np.ndarray) -> np.ndarray:
        return np.asarray(self.decisions[decisions])

    def loss(self, predicted: Any, y: Any, costs: Any = None) -> np.ndarray:
        if costs is not None:
            self.arrange(costs)
        # Held-out rows may have classes that training lacked, which go after the known ones.
        y, known = read_rows(y, None), len(self.classes)
        names = name_array([*self.classes.tolist(), *set(y[places(y, self.classes) < 0].tolist())])
        decisions = indices(predicted, self.decisions, "the prediction", "the decisions")
        decisions = np.where(decisions < known, decisions, decisions + len(names) - known)
        return np.asarray(self.task.loss(decisions, places(y, names), len(names)))


def match_class_rows(task: Task, found: np.ndarray) -> Coding:
    """Match a task whose labels are rows of classes with the sorted classes `found`."""
    extra = task._extra_decisions()
    classes = found if task.size is None else classes_by_place(found, task.size - len(extra))
    decisions = with_markers(classes, extra)
    return DeferCoding(task._replaced(n_classes=len(classes)), len(decisions), classes, decisions)


def bind_rows(task: Task, y: Any) -> Coding:
    """Match a task whose labels are not single classes with the targets `y`."""
    y = read_rows(y, None)
    if task._label_axes == 1 and y.ndim != 2:
        raise ValueError(f"y must be a matrix with a row of labels for {task}, got shape {y.shape}")
    if task._extra_decisions():
        return match_class_rows(task, distinct_classes(y))
    task = task._for_labels(y)
    size = task.count_scores(y)
    task.check_size(size)
    if isinstance(task, LabelSetTask):
        return SetCoding(task, size, np.arange(y.shape[1]), np.arange(2))
    return Coding(task, size, np.arange(size), np.arange(size))
