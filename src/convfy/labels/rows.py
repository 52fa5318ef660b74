"""Targets that are rows: label sets, gains, experts' answers, or the labels of a user's task."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from convfy.labels.coding import Coding, read_rows
from convfy.labels.columns import distinct_classes
from convfy.labels.names import classes_by_place, indices, places, with_markers
from convfy.tasks import NDCG, Defer, FBeta, LabelSetTask, Task
from convfy.tasks.label_sets import read_indicators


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
