"""Decisions for a task or a metric, from any classifier's probabilities."""

from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_dask_dataframe, is_into_dataframe
from sklearn import get_config
from sklearn.base import MetaEstimatorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags, indexable
from sklearn.utils.metadata_routing import (
    MetadataRouter,
    MethodMapping,
    get_routing_for_object,
    process_routing,
)
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_consistent_length, check_is_fitted, has_fit_parameter

from convfy._checks import read_weights
from convfy._dask import computed, is_dask, local_model
from convfy._estimators.base import DecidingClassifier, lazy_on_dask
from convfy._estimators.tuning import Fold, make_folds, progress_bar
from convfy._labels import Coding, bind
from convfy._labels.classes import match_classes
from convfy._labels.coding import has_label_sets, read_rows
from convfy._labels.cost_columns import CostColumns, cost_function_of
from convfy._labels.names import distinct_classes, ordered_categories, read_column
from convfy.metrics import DecisionRule, Metric
from convfy.metrics._correction import looks_memorised, shares_differ
from convfy.metrics._cutoffs import Budget
from convfy.metrics._hashing import hash_rows
from convfy.metrics._held_out import HeldOut
from convfy.metrics._rule import check_goal
from convfy.sklearn._folds import groups_of_copies, sample_rows, usable_folds
from convfy.sklearn._refitting import Fitted, TrainingData, take_rows
from convfy.sklearn._scoring import metric_score
from convfy.tasks import Hamming, SingleLabelTask, ZeroOne

# Fewer rows than this rarely show a need for correction, so they are not worth five more fits.
_ROWS_TO_CORRECT = 200


class DecisionClassifier(MetaEstimatorMixin, DecidingClassifier):
    """Takes the best decision for a task or a metric, from another classifier's probabilities.

    It fits the estimator, and then a `DecisionRule` to that estimator's held-out probabilities.
    Classes are matched by name. The estimator may be balanced, resampled, bagged, a pipeline, or
    fitted long ago.

    Args:
        estimator: a classifier with `predict_proba`. One inside a `FrozenEstimator` is not fitted
            again: give `fit` a fair sample of rows, which for a metric it must not have seen.
        task: a task with one class in each row; a `Metric`; or a function from X to costs per
            row, such as `CostColumns`. By default it is `ZeroOne()`. Label sets take `Hamming`,
            `PrecisionAtK`, `MacroF1` and `MicroF1`.
        calibrate: whether to correct the probabilities where held-out labels show a clear need.
            With a task, "auto" fits folds for that only if the estimator memorises its
            training rows or misses their labels' shares, and True always does. False never
            corrects them.
        class_prior: each class's share in the population, in sorted order or by name, if the rows
            that `fit` gets were resampled.
        cv: the folds that give held-out probabilities: a splitter, or a number of shuffled folds,
            stratified or by `groups` if `fit` gets any.
        random_state: the seed of those folds.
        n_jobs: how many of them to fit at once.
        verbose: whether to show a progress bar. By default, on a terminal when the work is long.
        reject_label: as for `ConvFYClassifier`.

    Attributes:
        estimator_: the estimator, fitted on all rows.
        rule_: the fitted `DecisionRule`.
        task_: the task, with its classes' names; for a metric, the one that was found.
        reached_: for a budget, its figures on the held-out rows.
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
    calibrate: bool | str = "auto"  # older pickles lack it
    _estimator_classes: np.ndarray | None = None

    def __init__(
        self,
        estimator: Any,
        task: Any = None,
        *,
        calibrate: bool | str = "auto",
        class_prior: Any = None,
        cv: Any = 5,
        random_state: Any = 0,
        n_jobs: int | None = None,
        verbose: bool | None = None,
        reject_label: Any = None,
    ) -> None:
        self.estimator = estimator
        self.task = task
        self.calibrate = calibrate
        self.class_prior = class_prior
        self.cv = cv
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.reject_label = reject_label

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        costs: Any = None,
        groups: Any = None,
        **params: Any,
    ) -> Self:
        """Fit the estimator and the rule. `params` go to the estimator's `fit`, or are routed."""
        if not hasattr(self.estimator, "predict_proba"):
            raise TypeError(f"estimator must have predict_proba, which {self.estimator!r} lacks")
        if self.calibrate not in ("auto", True, False):
            raise ValueError(f"calibrate must be 'auto', True or False, got {self.calibrate!r}")
        (X,), y = indexable(X), self._checked_targets(X, y)
        levels = None if has_label_sets(y) else ordered_categories(y)
        y = read_rows(y) if has_label_sets(y) else y if levels else read_column(y)
        groups = computed(groups)
        weights = None if sample_weight is None else read_weights(sample_weight, len(y))
        features = self._features(X)
        if self._is_frozen:
            check_is_fitted(self.estimator)
            if params:
                raise TypeError(
                    f"a frozen estimator is not fitted, so it takes no {sorted(params)}"
                )
            data, fitted = None, Fitted(local_model(self.estimator))
        else:
            self._read(X, y, levels, weights, costs, None)  # refuse bad targets before any long fit
            params = self._estimator_params(weights, groups, params)
            for name, pairs in params.items():
                if name.endswith("eval_set") and isinstance(pairs, list):
                    params[name] = [(self._features(it[0]), *it[1:]) for it in pairs]
            data = TrainingData(self.estimator, features, y, params)
            fitted = data.fit()
        self.estimator_, self._estimator_classes = fitted
        known = self.estimator_.classes_ if fitted.classes is None else fitted.classes
        coding, rows = self._read(X, y, levels, weights, costs, known)
        self._metric = self.task if isinstance(self.task, Metric) else None
        self._levels = levels
        self.rule_ = self._fit_rule(coding, rows, features, data, groups)
        if self._metric and rows.has_label_sets:
            coding = bind(self.rule_.task_, y)
        elif self._metric:
            assert isinstance(self.rule_.task_, SingleLabelTask)
            coding = match_classes(self.rule_.task_, coding.classes, None, self.reject_label, None)
        self._set_coding(coding, rows.costs is not None)
        return self

    def _read(
        self, X: Any, y: Any, levels: Any, weights: Any, costs: Any, known: Any
    ) -> tuple[Coding, HeldOut]:
        """Match the task with `y` and the `known` classes. The rows have no probabilities yet."""
        is_sets, goal = has_label_sets(y), self._fixed_task
        metric = goal if isinstance(goal, Metric) else None
        task = (Hamming() if is_sets else ZeroOne()) if metric or goal is None else goal
        check_goal(task, is_sets)
        if is_sets:
            coding, names = bind(task, y), None
        else:
            assert isinstance(task, SingleLabelTask)
            found = distinct_classes(read_column(y)) if known is None else np.unique(known)
            costs = self._training_costs(X, y, costs, found)
            width = None if costs is None else np.shape(costs)[-1]
            if known is None and not (metric and metric.is_ordered):
                bind(task, y, self.reject_label, width)  # refuses a regression's targets
            coding = match_classes(task, found, levels, self.reject_label, width)
            names = tuple(coding.by_score(coding.classes).tolist())
        costs = None if costs is None else coding.arrange(costs)
        check_consistent_length(X, costs)
        coding.weights(y, weights, self.class_prior)  # refuses a bad class_prior
        labels, weights = coding.encode(y).astype(int), read_weights(weights, len(y))
        rows = HeldOut(np.empty((len(y), 0)), labels, weights, names, levels, costs)
        if metric:
            metric._check(coding.classes, levels, is_sets, costs is not None)
        return coding, rows

    def _fit_rule(
        self, coding: Coding, rows: HeldOut, X: Any, data: TrainingData | None, groups: Any
    ) -> DecisionRule:
        """Fit the rule to a frozen model's rows, to training rows if they suffice, or to folds."""
        goal = self._metric or coding.task
        needs_new_rows = bool(self._metric) or self.calibrate is True
        rule = DecisionRule(goal, class_prior=self.class_prior, calibrate=bool(self.calibrate))
        if isinstance(goal, Budget):
            rows = replace(rows, hashes=hash_rows(X, len(rows)))
        if data is None:
            rows = replace(rows, probabilities=self._probabilities(coding, X))
            # For a task, these may be the rows that the model was trained on.
            if not needs_new_rows and looks_memorised(rows):
                rule.calibrate = False
            return rule._fit(rows, may_sharpen=needs_new_rows)
        if self._metric and not isinstance(goal, Budget):  # the search reads held-out rows alone
            return rule._fit(
                self._cross_predict(coding, rows, data, self._folds(data, rows, groups))[0]
            )

        sample, weights = sample_rows(rows)
        probabilities = self._probabilities(coding, take_rows(X, sample))
        seen = replace(rows[sample], weights=weights, probabilities=probabilities)
        needs_folds = needs_new_rows or (rule.calibrate and _may_need_correction(seen))
        if not needs_folds or not (folds := self._folds(data, rows, groups)):
            rule.calibrate = False
            return rule._fit(seen)
        if not isinstance(goal, Budget):
            return rule._fit(self._cross_predict(coding, rows, data, folds)[0])

        # A budget also needs to know how each fold's model treats its own training rows.
        probes = [np.flatnonzero(np.isin(sample, train)) for train, _ in folds]
        held_out, of_probes = self._cross_predict(
            coding, rows, data, folds, [sample[it] for it in probes]
        )
        seen_by_folds = replace(seen[np.concatenate(probes)], probabilities=of_probes)
        rule._fit(held_out)._carry_over(held_out, seen_by_folds, seen)
        return rule

    def _folds(self, data: TrainingData, rows: HeldOut, groups: Any) -> list[Fold]:
        if self.class_prior is not None and groups is None and isinstance(self.cv, Integral | None):
            groups = groups_of_copies(data.X, rows.labels)
        folds = make_folds(self.cv, data.X, data.y, rows.labels, groups, self.random_state)
        if is_dask(data.X):  # its rows can be taken only in their order
            folds = [(np.sort(train), np.sort(test)) for train, test in folds]
        return usable_folds(folds, rows, needs_every_class=bool(self._metric))

    def _cross_predict(
        self,
        coding: Coding,
        rows: HeldOut,
        data: TrainingData,
        folds: list[Fold],
        probes: list[np.ndarray] | None = None,
    ) -> tuple[HeldOut, np.ndarray]:
        """Return the held-out rows, and the probabilities of any further rows for each fold."""
        probes = probes or [np.empty(0, int)] * len(folds)
        jobs = (
            delayed(data.held_out)(coding, train, test, probe)
            for (train, test), probe in zip(folds, probes, strict=True)
        )
        parts = []
        with progress_bar("folds", len(folds), self.verbose) as bar:
            for part in Parallel(self.n_jobs, return_as="generator")(jobs):
                parts.append(part)
                bar.update()
        of_tests, of_probes = map(np.concatenate, zip(*parts, strict=True))
        tests = np.concatenate([test for _, test in folds])
        return replace(rows[tests], probabilities=of_tests), of_probes

    @property
    def _is_frozen(self) -> bool:
        return isinstance(self.estimator, FrozenEstimator)

    def _estimator_params(
        self, weights: Any, groups: Any, params: dict[str, Any]
    ) -> dict[str, Any]:
        """Route the metadata. Without routing, weights and groups go to a pipeline's last step."""
        given = {"sample_weight": weights, "groups": groups}
        given = {name: value for name, value in given.items() if value is not None}
        if get_config()["enable_metadata_routing"]:
            return dict(process_routing(self, "fit", **given, **params).estimator.fit)
        final, prefix = self.estimator, ""
        while isinstance(final, Pipeline):
            final, prefix = final[-1], f"{prefix}{final.steps[-1][0]}__"
        splitter = get_routing_for_object(getattr(final, "cv", None))
        if not (has_fit_parameter(final, "groups") or splitter.consumes("split", ["groups"])):
            given.pop("groups", None)
        return {prefix + name: value for name, value in given.items()} | params

    def get_metadata_routing(self) -> Any:
        """Return a router that passes what the estimator's `fit` requests on to it."""
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        if self._is_frozen:
            return router
        mapping = MethodMapping().add(caller="fit", callee="fit")
        return router.add(estimator=self.estimator, method_mapping=mapping)

    def _features(self, X: Any) -> Any:
        """Also leave out the columns of costs if a frozen model was trained without them."""
        costs = cost_function_of(self.task)
        if not (self._is_frozen and costs and (is_into_dataframe(X) or is_dask_dataframe(X))):
            return super()._features(X)
        table, names = nw.from_native(X), list(getattr(self.estimator, "feature_names_in_", ()))
        if names and set(names) < set(table.columns):
            return table.select([it for it in table.columns if it in names]).to_native()
        count = getattr(self.estimator, "n_features_in_", None)
        if isinstance(costs, CostColumns) and count == len(table.columns) - len(costs.columns):
            return costs.dropped_from(X)
        return super()._features(X)

    def _probabilities(self, coding: Coding, features: Any) -> np.ndarray:
        return coding.mean_of(self.estimator_, features, self._estimator_classes)

    @lazy_on_dask
    def predict(self, X: Any, costs: Any = None) -> np.ndarray:
        """Return the decision for each row."""
        features, costs = self._features(X), self._arranged(X, costs)
        mean = self._probabilities(self._coding, features)
        check_consistent_length(mean, costs)
        return self._coding.decode(self.rule_._decide(mean, costs, features))

    @lazy_on_dask
    def predict_proba(self, X: Any, costs: Any = None) -> np.ndarray:
        """Return the probabilities that the decisions rest on, for each class in `classes_`."""
        mean = self._probabilities(self._coding, self._features(X))
        return self._coding.by_class(self.rule_._corrected(mean))

    def score(self, X: Any, y: Any, sample_weight: Any = None, costs: Any = None) -> float:
        """Return what `task_scorer` gives for a metric; for a task, as `ConvFYClassifier` does."""
        check_is_fitted(self)
        if self._metric is None:
            return super().score(X, y, sample_weight, costs)
        y, sample_weight, costs = map(computed, (y, sample_weight, self._costs_for(X, costs)))
        weights = self._coding.weights(y, sample_weight, self.class_prior)
        return metric_score(self._metric, self, computed(self.predict(X, costs)), y, weights, costs)

    @property
    def reached_(self) -> dict[str, float] | None:
        """For a budget, its figures on the held-out rows."""
        return self.rule_.reached_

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

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_coding" in state and "rule_" not in state:  # older pickles hold the bare task
            self.rule_ = DecisionRule(self.task_, calibrate=False)
            self.rule_.task_, self.rule_._size = self.task_, self._coding.size
            self._levels = state.get("_metric_coding", self._coding).task.class_names


def _may_need_correction(seen: HeldOut) -> bool:
    """Tell from a model's own training rows whether folds are worth fitting."""
    return shares_differ(seen) or (len(seen) >= _ROWS_TO_CORRECT and looks_memorised(seen))
