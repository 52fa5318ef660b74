"""Reading the probabilities and labels that a decision rule is fitted to."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from convfy._checks import raise_if_any, read_weights
from convfy._labels.names import indices, name_array, ordered_categories, places, read_column, shown
from convfy.tasks import Hamming, Task, ZeroOne
from convfy.tasks._base import IGNORED_LABEL
from convfy.tasks._names import Names, column_names, read_names

# A sample of this many probabilities takes 128 MiB. With very many classes it needs more.
_SAMPLED_SCORES, _MIN_SAMPLED_ROWS, _MAX_SAMPLED_ROWS = 2**24, 20_000, 10**6


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Labelled rows with a model's probabilities. Labels are column indices, or rows of 0 and 1."""

    probabilities: np.ndarray
    """As (rows, classes), in the type that they came in."""
    labels: np.ndarray
    weights: np.ndarray
    classes: Names | None = None
    """What the columns stand for, or None if the labels gave their indices."""
    levels: list[Any] | None = None
    """The order of the classes, if the labels have one."""
    costs: np.ndarray | None = None
    hashes: np.ndarray | None = None
    """A number from 0 to 1 for each row, which breaks ties."""

    @classmethod
    def read(
        cls,
        probabilities: Any,
        labels: Any,
        sample_weight: Any = None,
        classes: Iterable[Hashable] | None = None,
    ) -> Self:
        """Join the batch axes. Ignored labels get the weight 0; `kept` drops those rows."""
        columns, levels = column_names(probabilities), ordered_categories(labels)
        probabilities, given = as_numpy(probabilities), as_numpy(labels)
        if probabilities.ndim < 2 or not probabilities.size:
            raise ValueError(
                f"probabilities must have shape (rows, ..., classes), got {probabilities.shape}. "
                "For two classes give both columns"
            )
        *batch, size = probabilities.shape
        is_sets = given.shape == probabilities.shape
        if not is_sets and given.shape not in (tuple(batch), (*batch, 1)):
            raise ValueError(
                f"labels of shape {given.shape} are inconsistent with probabilities of shape "
                f"{probabilities.shape}, whose classes must be on the last axis"
            )
        probabilities = probabilities.reshape(-1, size)
        weights = None if sample_weight is None else as_numpy(sample_weight).squeeze()
        weights = weights.ravel() if weights is not None and weights.ndim else weights
        weights = read_weights(weights, len(probabilities))
        if is_sets:
            bad = ~np.isin(given, (0, 1, IGNORED_LABEL))
            raise_if_any(bad, "labels", given, "label sets must be 0 or 1")
            given = given.reshape(-1, size).astype(np.int8)
            return cls(probabilities, given, weights * (given != IGNORED_LABEL).any(axis=1))
        given = read_column(labels if given.ndim == 1 else given.ravel())
        names = read_names("classes", classes, None)
        is_used = (given != IGNORED_LABEL) | (IGNORED_LABEL in (names or ()))
        if not hasattr(labels, "detach") or names:  # a tensor's labels are indices
            names = _class_names(columns, given[is_used], names, size)
        found = np.zeros(len(given), np.intp)
        found[is_used] = indices(
            given[is_used], name_array(names or range(size)), "labels", "the classes"
        )
        return cls(probabilities, found, weights * is_used, names, levels)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Any) -> Self:
        fields = "probabilities", "labels", "weights", "costs", "hashes"
        parts = {name: getattr(self, name) for name in fields}
        return replace(self, **{name: it[rows] for name, it in parts.items() if it is not None})

    @property
    def size(self) -> int:
        """The number of classes."""
        return int(self.probabilities.shape[1])

    @property
    def names(self) -> np.ndarray:
        return name_array(self.classes or range(self.size))

    @property
    def has_label_sets(self) -> bool:
        return self.labels.ndim == 2

    @property
    def indicators(self) -> np.ndarray:
        """Whether each row has each class, or label."""
        if self.has_label_sets:
            return np.asarray(self.labels == 1)
        return np.asarray(self.labels[:, None] == np.arange(self.size))

    def check_classes(self) -> None:
        if not np.ptp(self.labels):
            raise ValueError("labels needs at least 2 classes, but has only one")

    def kept(self, sampled: bool = True) -> Self:
        """Return the rows that have weight, checked and in float64; of very many, a sample."""
        if not len(kept := np.flatnonzero(self.weights)):
            raise ValueError("every label is ignored, or has the weight 0")
        most = np.clip(_SAMPLED_SCORES // self.size, _MIN_SAMPLED_ROWS, _MAX_SAMPLED_ROWS)
        if sampled and len(kept) > most:
            kept = np.sort(np.random.default_rng(0).choice(kept, most, replace=False))
        rows = self if len(kept) == len(self) else self[kept]
        task = Hamming() if self.has_label_sets else ZeroOne()
        return replace(rows, probabilities=read_probabilities(rows.probabilities, task))

    def in_order(self, order: np.ndarray) -> Self:
        """Return the rows with the columns `order`."""
        if (order == np.arange(self.size)).all():
            return self
        return replace(
            self,
            probabilities=self.probabilities[:, order],
            labels=np.argsort(order)[self.labels],
            classes=tuple(self.names[order].tolist()),
        )


def effective_count(weights: np.ndarray) -> float:
    """Return Kish's number of rows of equal weight that tell as much as these."""
    return float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 0.0


def as_numpy(values: Any) -> np.ndarray:
    """Return a table, a sparse matrix or a tensor on any device as an array."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        is_half = values.is_floating_point() and values.element_size() < 4
        values = values.float() if is_half else values
    return np.asarray(values.toarray() if sparse.issparse(values) else values)


def read_probabilities(values: np.ndarray, task: Task) -> np.ndarray:
    """Return checked probabilities in float64."""
    values = np.asarray(values, np.float64)
    if np.isnan(values).any():
        raise ValueError("probabilities has NaN")
    task.check_size(values.shape[-1])
    return np.asarray(task._read_mean(values, "probabilities"))


def _class_names(
    columns: Any, labels: np.ndarray, classes: Names | None, size: int
) -> Names | None:
    """Return what the columns stand for, or None if the labels are their indices."""
    found = np.unique(labels)
    if classes is None and columns is not None and (places(found, name_array(columns)) >= 0).all():
        classes = read_names("classes", columns, None)
    # Without a 0, the labels 1 and 2 could as well be the first two of 1, 2 and 3.
    if classes is None and len(found) < size and 0 in found.tolist() and found[-1] < size:
        return None
    if classes is None and len(found) != size:
        raise ValueError(
            f"probabilities has {size} columns, but labels has the classes {shown(found)}: name "
            f"the columns with classes=[...], or with classes=range({size}) if these are indices"
        )
    classes = classes or tuple(found.tolist())
    if classes == tuple(range(size)) and not isinstance(classes[0], bool):
        return None
    if len(classes) != size:
        raise ValueError(f"classes has {len(classes)} names, but probabilities has {size} columns")
    return classes
