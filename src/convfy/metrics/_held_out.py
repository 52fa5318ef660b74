"""Checking the probabilities and labels that a task is fitted to."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.utils.validation import check_array, check_consistent_length

from convfy._checks import read_weights
from convfy._labels.names import are_numbers, indices, name_array, places, read_column, shown
from convfy.tasks import ZeroOne
from convfy.tasks._names import Names, read_names


class HeldOut(NamedTuple):
    """The rows that have weight. Labels are column indices, and the weights sum to 1."""

    probabilities: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    classes: Names | None

    @classmethod
    def read(
        cls, probabilities: Any, labels: Any, sample_weight: Any, classes: Iterable[Hashable] | None
    ) -> Self:
        mean = check_array(probabilities, dtype=np.float64, input_name="probabilities")
        ZeroOne().check_size(size := mean.shape[1])
        mean, labels = ZeroOne()._read_mean(mean, "probabilities"), read_column(labels)
        check_consistent_length(mean, labels)
        names = _class_names(getattr(probabilities, "columns", None), labels, classes, size)
        labels = indices(labels, name_array(names or range(size)), "labels", "the classes")
        weights = read_weights(sample_weight, len(labels))
        rows = slice(None) if weights.all() else weights > 0
        return cls(mean[rows], labels[rows], weights[rows] / weights.sum(), names)


def _class_names(
    columns: Any, labels: np.ndarray, classes: Iterable[Hashable] | None, size: int
) -> Names | None:
    """Return what the columns stand for, or None if the labels are their indices."""
    found = np.unique(labels)
    if classes is None and columns is not None and (places(found, name_array(columns)) >= 0).all():
        classes = columns
    if classes is None and len(found) == size:
        classes = None if found.tolist() == list(range(size)) else found
    elif classes is None and not (are_numbers(found) and found[0] == 0 and found[-1] < size):
        raise ValueError(
            f"probabilities has {size} columns, but labels has the classes {shown(found)}: name "
            "the columns with classes=[...]"
        )
    names = read_names("classes", classes)
    if names is not None and len(names) != size:
        raise ValueError(f"classes has {len(names)} names, but probabilities has {size} columns")
    return names
