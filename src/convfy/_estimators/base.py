"""What every estimator does with its targets and its scores."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import wraps
from numbers import Real
from typing import Any, ClassVar

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_into_dataframe
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_consistent_length, check_is_fitted

from convfy._dask import computed, gathered, is_dask, map_rows
from convfy._estimators.training import TrainingLabels, scores_from_outputs
from convfy._labels import Coding, bind
from convfy._labels.cost_columns import CostColumns, cost_function_of, costs_from, is_cost_function
from convfy._labels.names import read_column
from convfy.loss import ConvFY
from convfy.metrics import Metric
from convfy.tasks import LabelSetTask, SingleLabelTask, Task


def refuse_times(X: Any) -> None:
    """Raise for a DataFrame's column of dates or durations, which has no unit as a number."""
    times = {}
    if hasattr(X, "columns") and hasattr(X, "iloc"):  # pandas, or Dask
        times = {name: dtype for name, dtype in X.dtypes.items() if dtype.kind in "mM"}
    elif is_into_dataframe(X):
        schema = nw.from_native(X).schema
        times = {name: str(dtype).lower() for name, dtype in schema.items() if dtype.is_temporal()}
    if times:
        name, dtype = next(iter(times.items()))
        raise TypeError(f"column {name!r} has type {dtype}: turn it into numbers, or drop it")


def lazy_on_dask(method: Callable[..., np.ndarray]) -> Callable[..., Any]:
    """Let `predict` or `predict_proba` answer a Dask collection with a lazy Dask array."""

    @wraps(method)
    def call(model: "DecidingClassifier", X: Any, costs: Any = None) -> Any:
        check_is_fitted(model)
        if not is_dask(X):
            return method(model, X, costs)
        empty = np.empty((0, len(model.classes_)))
        if method.__name__ == "predict":
            empty = np.empty((0, *model._coding.decision_shape), model.decisions_.dtype)
        arrays = [] if costs is None else [costs]
        return map_rows(getattr(model, method.__name__), X, empty, *arrays)

    return call


class DecidingClassifier(ClassifierMixin, BaseEstimator, ABC):
    """A classifier whose predictions are a task's decisions.

    `costs` gives each row a cost matrix of its own, as [row, true class, decision]. A model that
    was fitted with costs needs them for every prediction, unless its task is a function that
    gives them.
    """

    task: Any
    reject_label: Any
    class_prior: Any = None  # older pickles lack it
    has_row_costs_: bool
    _coding: Coding
    _cost_function: Any = None

    # Costs mean nothing unless they follow their rows, so they are routed without being asked for.
    __metadata_request__fit: ClassVar = {"costs": True}
    __metadata_request__predict: ClassVar = {"costs": True}
    __metadata_request__predict_proba: ClassVar = {"costs": True}
    __metadata_request__predict_log_proba: ClassVar = {"costs": True}
    __metadata_request__score: ClassVar = {"costs": True}

    @abstractmethod
    def predict(self, X: Any, costs: Any = None) -> np.ndarray:
        """Return the decision for each row."""

    @abstractmethod
    def predict_proba(self, X: Any, costs: Any = None) -> np.ndarray:
        """Return the estimated probability of each class, or label, in `classes_`."""

    @property
    def classes_(self) -> np.ndarray:
        """The sorted classes: the columns of `predict_proba`."""
        return self._coding.classes

    @property
    def decisions_(self) -> np.ndarray:
        """The values that `predict` can return."""
        return self._coding.decisions

    @property
    def task_(self) -> Task:
        """The task, with the names and sizes that the targets gave it."""
        return self._coding.task

    @property
    def _fixed_task(self) -> Any:
        """The task, or None if it is a function that gives costs per row."""
        return None if is_cost_function(self.task) else self.task

    def _checked_targets(self, X: Any, y: Any) -> Any:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        if self.reject_label is not None:
            check_scalar(self.reject_label, "reject_label", (str, Real))
        y = computed(y) if hasattr(y, "__len__") else np.asarray(y)
        check_consistent_length(X, y)
        return y

    def _training_costs(self, X: Any, y: Any, costs: Any, classes: Any = None) -> Any:
        """Return the costs per row of a fit, for X as the user gave it."""
        if callable(costs):
            raise TypeError("costs= takes an array. Give a function of X as the estimator's task")
        if (function := cost_function_of(self.task)) is None:
            return computed(costs)
        if costs is not None:
            raise ValueError("the task is a function that gives the costs, so fit takes no costs=")
        labels = read_column(self._checked_targets(X, y))
        return costs_from(function, X, np.unique(labels) if classes is None else classes)

    def _set_coding(self, coding: Coding, has_row_costs: bool) -> None:
        self._coding, self.has_row_costs_ = coding, has_row_costs
        self._cost_function = cost_function_of(self.task)

    def _costs_for(self, X: Any, costs: Any) -> Any:
        if costs is None and self._cost_function is not None:
            return costs_from(self._cost_function, X, self.classes_, is_fitted=True)
        return costs

    def _features(self, X: Any) -> Any:
        """Return X without any columns that hold only costs."""
        costs = cost_function_of(self.task)
        is_dropped = isinstance(costs, CostColumns) and not costs.are_features
        return costs.dropped_from(X) if is_dropped else X

    def _arranged(self, X: Any, costs: Any) -> np.ndarray | None:
        costs = self._costs_for(X, costs)
        if self.has_row_costs_ and costs is None:
            raise ValueError(
                "this model was fitted with costs per row, so it needs costs=. Or give it a "
                "function from X to the costs as its task, which needs no passing on"
            )
        if costs is not None and not self.has_row_costs_:
            raise ValueError("this model was fitted without costs per row, so it takes no costs=")
        return None if costs is None else self._coding.arrange(costs)

    @lazy_on_dask
    def predict_log_proba(self, X: Any, costs: Any = None) -> np.ndarray:
        """Return the logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(self.predict_proba(X, costs)))

    def score(self, X: Any, y: Any, sample_weight: Any = None, costs: Any = None) -> float:
        """Return the accuracy for 0-1 loss, and minus the mean loss for any other task.

        With `class_prior`, the rows are weighed so that the classes have those shares.
        """
        check_is_fitted(self)
        y, sample_weight, costs = map(computed, (y, sample_weight, self._costs_for(X, costs)))
        predicted = computed(self.predict(X, costs))
        weights = self._coding.weights(y, sample_weight, self.class_prior)
        loss, task = self._coding.mean_loss(predicted, y, weights, costs), self.task_
        is_accuracy = isinstance(task, SingleLabelTask) and task._is_error_rate and costs is None
        return 1 - loss if is_accuracy else -loss

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_coding")


class TaskClassifier(DecidingClassifier):
    """A classifier that reads decisions and probabilities from its outputs through `loss_`."""

    loss_: ConvFY

    @abstractmethod
    def _outputs(self, X: Any) -> np.ndarray:
        """Return the model's outputs for each row, in the order of the task's scores."""

    def _read_targets(self, X: Any, y: Any, sample_weight: Any, costs: Any) -> TrainingLabels:
        if isinstance(self.task, Metric):
            raise TypeError(
                f"{self.task} is a metric, not a task: use DecisionClassifier(estimator, metric)"
            )
        y, width = self._checked_targets(X, y), None if costs is None else np.shape(costs)[-1]
        coding = bind(self._fixed_task, y, self.reject_label, width)
        return TrainingLabels.read(coding, y, sample_weight, costs, self.class_prior)

    def _set_fitted(self, targets: TrainingLabels, loss: ConvFY) -> None:
        self.loss_ = loss
        self._set_coding(targets.coding, targets.costs is not None)

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        scores: np.ndarray = scores_from_outputs(gathered(self._outputs, X), self._coding.size)
        if not (finite := np.isfinite(scores).all(axis=1)).all():
            raise ValueError(f"row {finite.argmin()} of X is too large: its scores are not finite")
        return scores

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the scores; for two classes, the second less the first."""
        return self._as_reported(self._scores(X))

    def _as_reported(self, scores: np.ndarray) -> np.ndarray:
        scores = self._coding.by_class(scores)
        is_binary = isinstance(self.task_, SingleLabelTask) and scores.shape[-1] == 2
        return scores[..., 1] - scores[..., 0] if is_binary else scores

    @lazy_on_dask
    def predict(self, X: Any, costs: Any = None) -> np.ndarray:
        """Return the decision for each row.

        With costs or rejection this differs, on purpose, from the most probable class.
        """
        scores = self._scores(X)
        return self._coding.decode(self.loss_.predict(scores, costs=self._arranged(X, costs)))

    @lazy_on_dask
    def predict_proba(self, X: Any, costs: Any = None) -> np.ndarray:
        """Return the estimated probability of each class, or label, in `classes_`."""
        scores = self._scores(X)
        mean = self.loss_.predict_proba(scores, costs=self._arranged(X, costs))
        return self._coding.probabilities(mean)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.classifier_tags.multi_label = isinstance(self.task, LabelSetTask)
        return tags
