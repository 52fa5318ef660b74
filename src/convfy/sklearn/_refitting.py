"""Fitting copies of any classifier on parts of one training set."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.utils import get_tags

from convfy._dask import is_dask, local_model, split_like, take_frame_rows
from convfy._labels import Coding
from convfy._labels.names import indices


class Fitted(NamedTuple):
    estimator: Any
    classes: np.ndarray | None = None
    """What its classes stand for, if it was given their numbers."""


@dataclass(frozen=True)
class TrainingData:
    """A classifier with the arguments of its `fit`."""

    estimator: Any
    X: Any
    y: Any
    params: dict[str, Any]

    def fit(self, rows: np.ndarray | None = None) -> Fitted:
        """Fit a copy on some rows, or on all."""
        y, params, classes = take_rows(self.y, rows), self.params, None
        if rows is not None:
            count = np.shape(self.y)[0]
            params = {
                name: take_rows(it, rows) if _length(it) == count else it
                for name, it in params.items()
            }
        if _needs_numbers(self.estimator, y):
            classes, y = np.unique(y, return_inverse=True)
            params = {
                name: [(X, indices(labels, classes, name, "the classes")) for X, labels in it]
                if name.endswith("eval_set")
                else it
                for name, it in params.items()
            }
        try:
            copy = clone(self.estimator)
        except RuntimeError:  # its constructor changes an argument, as CatBoost's does with a list
            copy = deepcopy(self.estimator)
        X = self._features(rows, rows)
        if is_dask(X):  # the boosters' own Dask classifiers take nothing else
            params = {
                name: split_like(X, it) if _length(it) == len(y) else it
                for name, it in params.items()
            }
            y = split_like(X, y)
        copy.fit(X, y, **params)
        return Fitted(local_model(copy), classes)

    def held_out(self, coding: Coding, train: np.ndarray, *tests: np.ndarray) -> list[np.ndarray]:
        """Fit on the rows `train`, and return the probabilities of each set of other rows."""
        estimator, classes = self.fit(train)
        return [
            coding.mean_of(estimator, self._features(rows, train), classes)
            if len(rows)
            else np.empty((0, coding.size))
            for rows in tests
        ]

    def _features(self, rows: np.ndarray | None, train: np.ndarray | None) -> Any:
        if train is not None and get_tags(self.estimator).input_tags.pairwise:
            matrix = self.X if hasattr(self.X, "tocsr") else np.asarray(self.X)
            return matrix[rows][:, train]  # a kernel has a column for each training row
        return take_rows(self.X, rows)


def take_rows(values: Any, rows: np.ndarray | None) -> Any:
    """Return some rows, or all for None, in the user's own container."""
    if rows is None:
        return values
    if isinstance(values, list | tuple):
        return [values[row] for row in rows]
    if is_dask(values) and hasattr(values, "iloc"):
        return take_frame_rows(values, rows)
    if hasattr(values, "iloc") or type(values).__module__.startswith("pyarrow"):
        return values.take(rows)
    return values[rows] if hasattr(values, "__getitem__") else np.asarray(values)[rows]


def _length(value: Any) -> int | None:
    """Return the number of rows of an argument that may have one entry for each."""
    return len(value) if isinstance(value, list) else next(iter(getattr(value, "shape", ())), None)


def _needs_numbers(estimator: Any, y: Any) -> bool:
    """Tell whether the estimator refuses these labels, and takes their numbers."""
    if np.ndim(y) != 1:
        return False
    parts = [estimator, *estimator.get_params().values()]
    libraries = {type(part).__module__.partition(".")[0] for part in parts}
    classes = np.unique(y)
    if "xgboost" in libraries:
        return bool(classes.tolist() != list(range(len(classes))))
    # scikit-learn takes grades such as 2.5 for a regression's targets. Ordered tasks do not.
    return "convfy" not in libraries and classes.dtype.kind == "f" and bool((classes % 1).any())
