"""Targets that are one class in each row."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from convfy._arrays.types import SameArray
from convfy._checks import raise_if_any
from convfy._labels.coding import Coding
from convfy._labels.names import (
    are_numbers,
    classes_by_place,
    distinct_classes,
    indices,
    level_order,
    name_array,
    ordered_categories,
    places,
    read_column,
    shown,
    with_markers,
)
from convfy._labels.priors import read_prior, weights_for_prior
from convfy._serialization import register
from convfy.loss import check_row_costs
from convfy.tasks import SingleLabelTask
from convfy.tasks._names import read_names


@register
@dataclass(frozen=True, eq=False)
class ClassCoding(Coding):
    """Classes by name. `classes` is sorted, and the scores are in the order of `task`."""

    task: SingleLabelTask
    order: np.ndarray
    """For each of `classes`, its place in the task as the user gave it."""
    decides_classes: bool = False
    """Whether `order` applies to the decisions as well."""

    @cached_property
    def _keeps_order(self) -> bool:
        """Whether the scores are in the user's order. Some tasks are rebuilt in sorted order."""
        names = self.task.class_names
        return names is not None and names != tuple(self.classes.tolist())

    def by_class(self, values: np.ndarray) -> np.ndarray:
        return values[..., self.order] if self._keeps_order else values

    def by_score(self, values: np.ndarray) -> np.ndarray:
        return values[..., np.argsort(self.order)] if self._keeps_order else values

    def encode(self, y: Any) -> np.ndarray:
        return indices(column_or_1d(y), self.by_score(self.classes), "y", "the classes")

    def decode(self, decisions: np.ndarray) -> np.ndarray:
        return np.asarray(self.decisions[decisions])

    def mean_label(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.asarray(np.bincount(labels, weights, self.size) / weights.sum())

    def weights(self, y: Any, sample_weight: Any, class_prior: Any) -> np.ndarray:
        weights = super().weights(y, sample_weight, None)
        if class_prior is None:
            return weights
        prior = self.by_score(read_prior(class_prior, self.classes))
        return weights_for_prior(prior, self.encode(y), weights)

    def arrange(self, costs: Any) -> np.ndarray:
        costs = np.asarray(costs, np.float64)
        check_row_costs(self.task, costs.shape, (len(np.atleast_1d(costs)), self.size))
        raise_if_any(~np.isfinite(costs), "costs", costs, "costs must be finite")
        if costs.shape[2] != len(self.decisions):
            raise ValueError(f"costs has {costs.shape[2]} decisions, not {len(self.decisions)}")
        return np.asarray(self.reordered(costs))

    def reordered(self, costs: SameArray) -> SameArray:
        """Do what `arrange` does, without its checks."""
        costs = costs[:, self.order]
        return costs[:, :, self.order] if self.decides_classes else costs

    def loss(self, predicted: Any, y: Any, costs: Any = None) -> np.ndarray:
        task, y = self.task, column_or_1d(y)
        answers = indices(predicted, self.decisions, "the prediction", "the decisions")
        if costs is not None:
            return np.asarray(self.arrange(costs)[np.arange(len(y)), self.encode(y), answers])
        # Held-out rows may have a class that training lacked, which some tasks can score.
        unseen = (places(y, self.classes) < 0) & (are_numbers(y) == are_numbers(self.classes))
        unseen_losses = task._unseen_class_loss(answers[unseen], y[unseen], self.size)
        if unseen_losses is None or not unseen.any():
            return np.asarray(task.loss(answers, self.encode(y), self.size))
        losses = np.empty(len(y))
        losses[~unseen] = task.loss(answers[~unseen], self.encode(y[~unseen]), self.size)
        losses[unseen] = unseen_losses
        return losses


def bind_classes(
    task: SingleLabelTask, y: Any, reject_label: Any, n_decisions: int | None
) -> Coding:
    """Match a task that has one class in each row with the classes found in `y`."""
    column = read_column(y)
    found = distinct_classes(column)
    if task.class_names is None and not task._is_ordered:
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
    task = task._for_labels(found)
    names = _class_names(task, found, levels)
    indices(found, names, "y", "the levels" if task._is_ordered else "the task's classes")
    task.check_size(size := len(names))
    order, bound = np.argsort(names), task._for_classes(names)
    # The labels' own type is kept where they show every class.
    classes = found if len(found) == size else names[order]
    scored = classes[places(name_array(bound.class_names or classes.tolist()), classes)]
    count = n_decisions or bound.count_decisions(size) or size
    decisions = scored if count == size else np.arange(count)
    if bound.decision_names is not None:
        decisions = name_array(read_names("decision_names", bound.decision_names, None) or ())
    elif bound._extra_decisions() and reject_label is None:
        decisions = with_markers(scored, bound._extra_decisions())
    elif bound._extra_decisions():
        if reject_label in classes.tolist():
            raise ValueError(f"reject_label is {reject_label!r}, which is one of the classes")
        decisions = name_array([*scored.tolist(), np.asarray(reject_label).item()])
    if len(decisions) != count and n_decisions is None:
        raise ValueError(
            f"{type(task).__name__} has {count} decisions, but names for {len(decisions)}: give "
            "each one a name in decision_names"
        )
    return ClassCoding(bound, size, classes, decisions, order, decisions is scored)


def _class_names(task: SingleLabelTask, found: np.ndarray, levels: list[Any] | None) -> np.ndarray:
    """Return the classes in the task's own order."""
    if task.class_names is not None:
        return name_array(read_names("class_names", task.class_names, None) or ())
    if task._is_ordered and levels:
        return name_array(levels)
    if task._is_ordered:
        found = found[level_order(found, None)]
    names = found if task.size is None else classes_by_place(found, task.size)
    if len(names) < 2:
        raise ValueError(f"y needs at least 2 classes, but has only one class: {names.tolist()}")
    # A loss such as |decision - class| reads indices as numbers, and a gap would shift them.
    reads_indices = task.size is None and not (task._is_symmetric or task._is_ordered)
    if reads_indices and are_numbers(names) and np.ptp(np.diff(names.astype(float))) > 0:
        raise ValueError(
            f"the classes {shown(names)} have gaps, so their indices are ambiguous: give "
            f"{type(task).__name__} a size if they are indices, or else class_names"
        )
    return names
