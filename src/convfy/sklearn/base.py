"""What every estimator does with its scores."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted

from convfy.errors import refuse
from convfy.labels import Names, bind_names
from convfy.loss import ConvFY
from convfy.sklearn.scoring import mean_loss
from convfy.tasks import NO_DECISION, Task, ZeroOne


class TaskClassifier(ClassifierMixin, BaseEstimator, ABC):
    """A classifier that reads decisions and probabilities from scores through `loss_`."""

    task: Task | None
    reject_label: Any
    loss_: ConvFY
    _names: Names

    @abstractmethod
    def _scores(self, X: Any) -> np.ndarray:
        """Return one score for each row and class."""

    @property
    def classes_(self) -> np.ndarray:
        """The sorted classes: the columns of `predict_proba`."""
        return self._names.classes

    @property
    def decisions_(self) -> np.ndarray:
        """The values that `predict` can return."""
        return self._names.decisions

    @property
    def task_(self) -> Task:
        """The task, with its classes in the order of `classes_`."""
        return self._names.task

    def _read_targets(self, y: Any, sample_weight: Any) -> tuple[Names, np.ndarray, np.ndarray]:
        """Return the names of classes and decisions, the class indices and the rows' weights."""
        check_classification_targets(y)
        names = bind_names(self.task, y, self.reject_label)
        weights = _check_sample_weight(sample_weight, y, dtype=np.float64)
        refuse(weights < 0, "sample_weight", weights, "weights must not be negative")
        if not weights.any():
            raise ValueError("sample_weight is zero for every row")
        return names, names.encode_labels(y), weights

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the scores; for two classes, the second less the first."""
        check_is_fitted(self)
        scores = self._scores(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        """Return the decision for each row, from `decisions_`.

        With costs or rejection this differs, on purpose, from the most probable class.
        """
        check_is_fitted(self)
        decisions = self.loss_.predict(self._scores(X))
        if (decisions == NO_DECISION).any():
            row = np.argmax(decisions == NO_DECISION)
            raise ValueError(f"row {row} of X is too large: its scores are not finite")
        return np.asarray(self.decisions_[decisions])

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the estimated probability of each class in `classes_`."""
        check_is_fitted(self)
        scores = self._scores(X)
        mean: np.ndarray = self.loss_.predict_proba(scores)
        if isinstance(self.task_, ZeroOne):
            # The top probabilities often tie exactly. One bit makes their argmax the decision.
            top = np.arange(len(mean)), scores.argmax(axis=1)
            tied = mean.argmax(axis=1) != top[1]
            mean[top] = np.where(tied, np.nextafter(mean[top], 1), mean[top])
        return mean

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(self.predict_proba(X)))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy for 0-1 loss, and minus the mean loss for any other task."""
        decisions = self.predict(X)
        return isinstance(self.task_, ZeroOne) - mean_loss(self._names, decisions, y, sample_weight)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "loss_")
