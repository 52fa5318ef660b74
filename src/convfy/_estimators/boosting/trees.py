"""What the boosted classifiers do with their features."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted, validate_data

from convfy._dask import computed, is_dask
from convfy._estimators.base import TaskClassifier, refuse_times
from convfy._estimators.boosting.features import (
    Categories,
    as_numbers,
    as_pandas,
    find_categories,
    with_zeros,
)
from convfy._estimators.boosting.objective import weight_unit
from convfy._estimators.training import TrainingLabels, scores_from_outputs


class TrainingSet(NamedTuple):
    """A float matrix, and its targets."""

    X: Any
    targets: TrainingLabels

    @classmethod
    def counted(cls, X: Any, targets: TrainingLabels) -> "TrainingSet":
        """Return the rows with their weights as multiples of `weight_unit`."""
        return cls(X, replace(targets, weights=targets.weights / weight_unit(targets.weights)))

    def take(self, rows: np.ndarray) -> "TrainingSet":
        return TrainingSet(self.X[rows], self.targets[rows])


class Contributions(NamedTuple):
    """The fields of a `shap.Explanation`, which is `shap.Explanation(**it._asdict())`.

    Attributes:
        values: each feature's contribution, as (rows, features, classes). Two classes share one
            score, and have no last axis.
        base_values: what these add to, to give `decision_function`.
        data: the features' values.
        feature_names: the columns' names.
    """

    values: np.ndarray
    base_values: np.ndarray
    data: np.ndarray
    feature_names: list[str]


class TreeClassifier(TaskClassifier):
    """A classifier that takes categories, missing cells and Dask collections."""

    _categories: Categories
    _category_values: dict[int, list[Any]]
    """The same categories as the training table held them. Only a fit needs these."""

    @abstractmethod
    def _outputs_of(self, X: Any) -> np.ndarray:
        """Return the model's outputs for a float matrix."""

    @abstractmethod
    def _contributions_of(self, X: Any) -> np.ndarray:
        """Return TreeSHAP's values as (rows, features + 1, outputs). The last is the base value."""

    @abstractmethod
    def _gains(self) -> np.ndarray:
        """Return the total gain of the splits on each feature."""

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's share of the splits' total gain, in the order of `feature_names_in_`."""
        check_is_fitted(self)
        gains = self._gains()
        return np.asarray(gains / (gains.sum() or 1))

    def contributions(self, X: Any) -> Contributions:
        """Return each feature's part in `decision_function`, by the library's own TreeSHAP."""
        check_is_fitted(self)
        if is_dask(X):
            raise TypeError("contributions needs its rows in memory: call compute() on X")
        numbers, X = self._read_features(X), as_pandas(self._features(X))
        outputs = self._contributions_of(numbers)
        parts = self._as_reported(scores_from_outputs(outputs, self._coding.size))
        names = getattr(self, "feature_names_in_", [f"x{it}" for it in range(self.n_features_in_)])
        data = X.to_numpy() if hasattr(X, "iloc") else with_zeros(numbers)
        return Contributions(parts[:, :-1], parts[:, -1], data, list(names))

    def _read_training(self, X: Any, y: Any, sample_weight: Any, costs: Any) -> TrainingSet:
        costs = self._training_costs(X, y, costs)
        X = as_pandas(self._features(X))
        refuse_times(X)
        if not is_dask(X) and not hasattr(X, "iloc"):
            X = as_numbers(X, {})
        validate_data(self, _header(X), skip_check_array=True)
        found = find_categories(X)
        self._categories = {place: list(values) for place, values in found.items()}
        self._category_values = {place: list(values.values()) for place, values in found.items()}
        X = as_numbers(X, self._categories)
        targets = self._read_targets(np.empty((X.shape[0], 0)), y, computed(sample_weight), costs)
        return TrainingSet.counted(X, targets)

    def _read_features(self, X: Any) -> Any:
        X = as_pandas(self._features(X))
        refuse_times(X)
        if not hasattr(X, "iloc") and not self._categories:
            X = as_numbers(X, {})
        validate_data(self, X, skip_check_array=True, reset=False)
        return as_numbers(X, self._categories)

    def _outputs(self, X: Any) -> np.ndarray:
        return self._outputs_of(self._read_features(X))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def _header(X: Any) -> Any:
    """Return something with the columns of `X` whose shape is known."""
    if not is_dask(X):
        return X
    return pd.DataFrame(columns=X.columns) if hasattr(X, "iloc") else np.empty((1, X.shape[1]))
