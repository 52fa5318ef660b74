"""Targets that are one class in each row."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from convfy._checks import raise_if_any
from convfy._labels.coding import Coding
from convfy._labels.names import (
    are_numbers,
    classes_by_place,
    distinct_classes,
    indices,
    name_array,
    ordered_categories,
    places,
    read_column,
    shown,
    with_markers,
)
from convfy.loss import check_row_costs
from convfy.tasks import CostMatrix, Hierarchy, Ordinal, Reject, SingleLabelTask, TopK, ZeroOne


@dataclass(frozen=True, eq=False)
class ClassCoding(Coding):
    """Classes by name. `classes` is sorted; so are the scores, unless the task is ordinal."""

    task: SingleLabelTask
    order: np.ndarray
    """For each of `classes`, its place in the task as the user gave it."""
    decides_classes: bool = False
    """Whether `order` applies to the decisions as well."""

    @property
    def _scored(self) -> np.ndarray:
        return self.by_score(self.classes)

    def by_class(self, values: np.ndarray) -> np.ndarray:
        return values[..., self.order] if isinstance(self.task, Ordinal) else values

    def by_score(self, values: np.ndarray) -> np.ndarray:
        return values[..., np.argsort(self.order)] if isinstance(self.task, Ordinal) else values

    def encode(self, y: Any) -> np.ndarray:
        return indices(column_or_1d(y), self._scored, "y", "the classes")

    def decode(self, decisions: np.ndarray) -> np.ndarray:
        return np.asarray(self.decisions[decisions])

    def mean_label(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.asarray(np.bincount(labels, weights, self.size) / weights.sum())

    def arrange(self, costs: Any) -> np.ndarray:
        costs = np.asarray(costs, np.float64)
        check_row_costs(self.task, costs.shape, (len(np.atleast_1d(costs)), self.size))
        raise_if_any(~np.isfinite(costs), "costs", costs, "costs must be finite")
        if costs.shape[2] != len(self.decisions):
            raise ValueError(f"costs has {costs.shape[2]} decisions, not {len(self.decisions)}")
        costs = costs[:, self.order]
        return np.asarray(costs[:, :, self.order] if self.decides_classes else costs)

    def loss(self, predicted: Any, y: Any, costs: Any = None) -> np.ndarray:
        task, y = self.task, column_or_1d(y)
        answers = indices(predicted, self.decisions, "the prediction", "the decisions")
        if costs is not None:
            return np.asarray(self.arrange(costs)[np.arange(len(y)), self.encode(y), answers])
        # Held-out rows may have a class that training lacked.
        if isinstance(task, Ordinal) and are_numbers(self.classes):
            return np.asarray(task._penalty(task._values(answers) - y.astype(float)))
        unseen = places(y, self.classes) < 0
        unseen &= isinstance(task, ZeroOne | Reject | TopK)
        unseen &= are_numbers(y) == are_numbers(self.classes)
        losses = task.loss(answers, self.encode(np.where(unseen, self.classes[0], y)), self.size)
        rejected = answers == self.size if isinstance(task, Reject) else False
        return np.where(unseen & ~np.asarray(rejected), 1.0, losses)


def bind_classes(
    task: SingleLabelTask, y: Any, reject_label: Any, n_decisions: int | None
) -> Coding:
    """Match a task that has one class in each row with the classes found in `y`."""
    column = read_column(y)
    found = distinct_classes(column)
    if not (
        isinstance(task, Ordinal | Hierarchy) or (isinstance(task, CostMatrix) and task.classes)
    ):
        check_classification_targets(column)
    return match_classes(task, found, ordered_categories(y), reject_label, n_decisions)


def match_classes(
    task: SingleLabelTask,
    found: np.ndarray,
    levels: list[Any] | None,
    reject_label: Any,
    n_decisions: int | None,
) -> Coding:
    """Match `task` with the sorted classes `found`. `levels` is their order, if they have one."""
    if isinstance(task, Ordinal):
        return _bind_levels(task, found, levels)
    if isinstance(task, CostMatrix):
        return _bind_matrix(task, found)
    if isinstance(task, Hierarchy):
        return _bind_hierarchy(task, found)
    classes = _at_least_two(found if task.size is None else classes_by_place(found, task.size))
    size, count = len(classes), n_decisions or task.count_decisions(len(classes))
    task.check_size(size)
    decisions = classes if count in (None, size) else np.arange(count or 0)
    if isinstance(task, Reject) and reject_label is None:
        decisions = with_markers(classes, ["reject"])
    elif isinstance(task, Reject):
        if reject_label in classes.tolist():
            raise ValueError(f"reject_label is {reject_label!r}, which is one of the classes")
        decisions = name_array([*classes.tolist(), np.asarray(reject_label).item()])
    return ClassCoding(task, size, classes, decisions, np.arange(size))


def _at_least_two(classes: np.ndarray) -> np.ndarray:
    if len(classes) < 2:
        raise ValueError(f"y needs at least 2 classes, but has only one class: {classes.tolist()}")
    return classes


def _bind_levels(task: Ordinal, found: np.ndarray, categories: list[Any] | None) -> Coding:
    if task.levels is not None:
        levels = name_array(task.levels)
    elif categories:
        levels = name_array(categories)
    elif are_numbers(found):
        levels = _at_least_two(found)
    else:
        raise ValueError(
            f"the order of {shown(found)} is unknown: make y an ordered pandas Categorical or a "
            "Polars Enum, or for the ordinal task give Ordinal(levels=[lowest, ..., highest])"
        )
    indices(found, levels, "y", "the levels")
    order, bound = np.argsort(levels), Ordinal(task.error, levels, task.quantile)
    return ClassCoding(bound, len(levels), levels[order], levels, order)


def _bind_matrix(task: CostMatrix, found: np.ndarray) -> Coding:
    named = classes_by_place(found, task.size) if task.classes is None else name_array(task.classes)
    indices(found, named, "y", "the cost matrix's classes")
    order = np.argsort(named)
    classes = found if len(found) == len(named) else named[order]
    costs, names = task.costs[order], task.decisions
    if decides_classes := costs.shape[0] == costs.shape[1] and names in (None, task.classes):
        costs, names, decisions = costs[:, order], None, classes
    else:
        decisions = np.arange(costs.shape[1]) if names is None else name_array(names)
    return ClassCoding(
        CostMatrix(costs, classes, names), task.size, classes, decisions, order, decides_classes
    )


def _bind_hierarchy(task: Hierarchy, found: np.ndarray) -> Coding:
    named, count = name_array(task.class_names), task.count_decisions(task.size)
    indices(found, named, "y", "the hierarchy's classes")
    order = np.argsort(named)
    bound = Hierarchy([task.paths[it] for it in order], task.back_off)
    return ClassCoding(bound, task.size, named[order], name_array(bound.nodes[:count]), order)
