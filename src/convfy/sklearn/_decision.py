"""Decisions for a task or a metric, from any classifier's probabilities."""

from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import get_config
from sklearn.base import MetaEstimatorMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags, indexable
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_consistent_length, check_is_fitted, has_fit_parameter

from convfy._checks import read_weights
from convfy._estimators.base import DecidingClassifier
from convfy._estimators.tuning import make_folds, progress_bar
from convfy._labels import Coding, bind
from convfy._labels.classes import match_classes
from convfy._labels.names import ordered_categories, read_column
from convfy.metrics import Metric
from convfy.sklearn._scoring import metric_score
from convfy.tasks import SingleLabelTask, ZeroOne
from convfy.tasks._row_costs import RowTables, read_row_costs


class DecisionClassifier(MetaEstimatorMixin, DecidingClassifier):
    """Takes the best decision for a task or a metric, from another classifier's probabilities.

    Classes are matched by name. `predict_proba` is the estimator's own, and nothing is trained for
    the task, so the estimator may be calibrated, bagged, a pipeline, or fitted long ago.

    Args:
        estimator: a classifier with `predict_proba`. One inside a `FrozenEstimator` is not fitted
            again; for a metric, give `fit` rows that it was not trained on.
        task: a task with one class in each row; a `Metric`; or a function from X to costs per
            row, such as `CostColumns`. By default it is `ZeroOne()`.
        cv: for a metric, the folds whose held-out probabilities give its task: a splitter, or a
            number of shuffled folds, stratified or by `groups` if `fit` gets any.
        random_state: the seed of those folds.
        n_jobs: how many of them to fit at once.
        verbose: whether to show a progress bar. By default, on a terminal when the work is long.
        reject_label: as for `ConvFYClassifier`.

    Attributes:
        estimator_: the estimator, fitted on all rows.
        task_: the task, with its classes' names; for a metric, the one that was found.
        classes_: the sorted classes.
        decisions_: the values that `predict` can return.

    >>> from sklearn.datasets import load_iris
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from convfy.metrics import Coverage
    >>> X, y = load_iris(return_X_y=True)
    >>> model = DecisionClassifier(GaussianNB(), Coverage(0.9)).fit(X, y)
    >>> float((model.predict(X) != -1).mean().round(1))
    0.9
    """

    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self,
        estimator: Any,
        task: Any = None,
        *,
        cv: Any = 5,
        random_state: Any = 0,
        n_jobs: int | None = None,
        verbose: bool | None = None,
        reject_label: Any = None,
    ) -> None:
        self.estimator = estimator
        self.task = task
        self.cv = cv
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.reject_label = reject_label

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, costs: Any = None, groups: Any = None
    ) -> Self:
        """Fit the estimator, and for a metric also find its task."""
        if not hasattr(self.estimator, "predict_proba"):
            raise TypeError(f"estimator must have predict_proba, which {self.estimator!r} lacks")
        if not isinstance(self._fixed_task, SingleLabelTask | Metric | None):
            raise TypeError(
                "task must be a task with one class in each row, such as CostMatrix(costs), a "
                f"Metric, or a function that gives costs, got {self.task!r:.200}"
            )
        metric = self.task if isinstance(self.task, Metric) else None
        if metric and costs is not None:
            raise ValueError(f"costs per row cannot go with a metric, such as {metric}")
        y = self._checked_targets(X, y)
        (X,), labels, levels = indexable(X), read_column(y), ordered_categories(y)
        y = y if levels else labels
        weights = None if sample_weight is None else read_weights(sample_weight, len(labels))
        is_frozen = isinstance(self.estimator, FrozenEstimator)
        if not is_frozen:
            self._bind(y, X, costs, metric)  # refuse bad targets before any long fit
        self.estimator_ = _fitted(self.estimator, X, y, weights, groups)
        coding, costs = self._bind(y, X, costs, metric, self.estimator_.classes_)
        if metric:
            rows, mean = self._held_out(coding, X, y, weights, groups, is_frozen)
            arguments = coding.encode(labels[rows]), None if weights is None else weights[rows]
            task = metric.fit_task(mean, *arguments, classes=range(coding.size))
            if task.class_names is not None:  # they are indices so far
                task = task._replaced(classes=coding.by_score(coding.classes), decisions=None)
            self._metric_coding = coding
            coding = match_classes(task, coding.classes, None, self.reject_label, None)
        self._metric = metric
        self._set_coding(coding, costs is not None)
        return self

    def _bind(
        self, y: Any, X: Any, costs: Any, metric: Metric | None, known: Any = None
    ) -> tuple[Coding, Any]:
        """Match the task, or one with a metric's order of classes, with `y` and `known`."""
        task = ZeroOne() if self._fixed_task is None else self._fixed_task
        if metric:
            task = metric._task_with_same_order()
        found = np.unique(read_column(y)) if known is None else np.unique(known)
        costs = self._training_costs(X, y, costs, found)
        width = None if costs is None else np.shape(costs)[-1]
        if known is None:
            coding = bind(task, y, self.reject_label, width)
        else:
            assert isinstance(task, SingleLabelTask)
            coding = match_classes(task, found, ordered_categories(y), self.reject_label, width)
        coding.encode(read_column(y))
        if costs is not None:
            check_consistent_length(X, coding.arrange(costs))
        return coding, costs

    def _held_out(
        self, coding: Coding, X: Any, y: Any, weights: Any, groups: Any, is_frozen: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return some rows, and their probabilities from a model that was not trained on them."""
        if is_frozen:
            return np.arange(len(y)), coding.mean_of(self.estimator_, X)
        labels = coding.encode(read_column(y))
        folds = make_folds(self.cv, X, y, labels, groups, self.random_state)
        if isinstance(self.cv, Integral) and groups is None:
            # A class of one row always trains, since XGBoost allows no gap in its labels.
            alone = np.flatnonzero(np.bincount(labels)[labels] == 1)
            folds = [(np.union1d(train, alone), np.setdiff1d(test, alone)) for train, test in folds]
        if not (folds := [it for it in folds if len(it[1]) and np.ptp(labels[it[0]])]):
            raise ValueError("no fold has two classes among its training rows")
        jobs = (
            delayed(_fold)(self.estimator, coding, (X, y, weights, groups), *fold) for fold in folds
        )
        parts = []
        with progress_bar("folds", len(folds), self.verbose) as bar:
            for part in Parallel(self.n_jobs, return_as="generator")(jobs):
                parts.append(part)
                bar.update()
        return np.concatenate([test for _, test in folds]), np.concatenate(parts)

    def predict(self, X: Any, costs: Any = None) -> np.ndarray:
        """Return the decision of least expected loss for each row."""
        check_is_fitted(self)
        mean, costs = self._coding.mean_of(self.estimator_, X), self._arranged(X, costs)
        if costs is None:
            return self._coding.decode(self.task_.decide(mean))
        check_consistent_length(mean, costs)
        task = RowTables(costs.shape[-1], read_row_costs(costs).table)
        return self._coding.decode(
            np.asarray(task.best_decision(task._read_mean(mean, "predict_proba")))
        )

    def predict_proba(self, X: Any, costs: Any = None) -> np.ndarray:
        """Return the estimator's probability of each class in `classes_`, whatever the costs."""
        check_is_fitted(self)
        return self._coding.by_class(self._coding.mean_of(self.estimator_, X))

    def score(self, X: Any, y: Any, sample_weight: Any = None, costs: Any = None) -> float:
        """Return the metric, negated if lower is better; for a task, as `ConvFYClassifier` does."""
        check_is_fitted(self)
        if self._metric is None:
            return super().score(X, y, sample_weight, costs)
        return metric_score(self._metric, self._metric_coding, self.predict(X), y, sample_weight)

    @property
    def n_features_in_(self) -> int:
        """The estimator's number of features."""
        return int(self.estimator_.n_features_in_)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The estimator's names of features."""
        return np.asarray(self.estimator_.feature_names_in_)

    def __sklearn_tags__(self) -> Any:
        tags, inner = super().__sklearn_tags__(), get_tags(self.estimator)
        tags.input_tags, tags.non_deterministic = inner.input_tags, inner.non_deterministic
        return tags


def _fold(estimator: Any, coding: Coding, data: tuple[Any, ...], train: Any, test: Any) -> Any:
    fitted = _fitted(estimator, *(_taken(it, train) for it in data))
    return coding.mean_of(fitted, _taken(data[0], test))


def _taken(values: Any, rows: np.ndarray) -> Any:
    """Return some rows, in the user's own container."""
    if values is None or isinstance(values, list | tuple):
        return values and [values[row] for row in rows]
    if hasattr(values, "iloc") or type(values).__module__.startswith("pyarrow"):
        return values.take(rows)
    return values[rows] if hasattr(values, "__getitem__") else np.asarray(values)[rows]


def _fitted(estimator: Any, X: Any, y: Any, weights: Any, groups: Any) -> Any:
    """Fit a copy. The weights go to a pipeline's last step, as do groups if that takes any."""
    if isinstance(estimator, FrozenEstimator):
        check_is_fitted(estimator)
        return estimator
    final, prefix = estimator, ""
    while isinstance(final, Pipeline):
        final, prefix = final[-1], f"{prefix}{final.steps[-1][0]}__"
    if get_config()["enable_metadata_routing"]:
        prefix = ""
    splitter = get_routing_for_object(getattr(final, "cv", None))
    takes_groups = has_fit_parameter(final, "groups") or splitter.consumes("split", ["groups"])
    given = {"sample_weight": weights, "groups": groups if takes_groups else None}
    options = {prefix + name: value for name, value in given.items() if value is not None}
    return clone(estimator).fit(X, y, **options)
