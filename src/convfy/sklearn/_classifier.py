"""The linear classifier."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from narwhals.dependencies import is_dask_dataframe, is_polars_lazyframe
from sklearn.utils import check_scalar
from sklearn.utils.validation import validate_data

from convfy._checks import positive_number, whole_number
from convfy._estimators.base import TaskClassifier, refuse_times
from convfy._estimators.training import TrainingLabels, default_strength
from convfy._labels.cost_columns import TaskOrCosts
from convfy.entropies import Entropy
from convfy.loss import ConvFY
from convfy.sklearn._linear import Coefficients, FitOptions, LinearFit


class LinearClassifier(TaskClassifier):
    """What the linear classifiers share: `coef_` and `intercept_`, in the order of `classes_`."""

    coef_: np.ndarray
    intercept_: np.ndarray
    fit_intercept: bool
    tol: float
    max_iter: int

    def _options(self) -> FitOptions:
        check_scalar(self.fit_intercept, "fit_intercept", (bool, np.bool_))
        tol = 0.0 if self.tol == 0 else positive_number("tol", self.tol)
        return FitOptions(self.fit_intercept, tol, whole_number("max_iter", self.max_iter, 1))

    def _read_features(self, X: Any, reset: bool) -> Any:
        if is_dask_dataframe(X) or is_polars_lazyframe(X):
            raise TypeError(
                "the linear model needs its rows in memory, but X is a Dask or other lazy frame: "
                "call its compute() or collect(), or use BoostedClassifier, which trains on Dask"
            )
        refuse_times(X := self._features(X))
        return validate_data(
            self, X, reset=reset, accept_sparse="csr", dtype=[np.float64, np.float32]
        )

    def _set_model(
        self, targets: TrainingLabels, loss: ConvFY, model: Coefficients, iterations: int
    ) -> None:
        self._set_fitted(targets, loss)
        self.coef_, self.intercept_ = self._reordered(model, self._coding.by_class)
        self.n_iter_ = np.array([iterations])

    def _model(self) -> Coefficients:
        return self._reordered(Coefficients(self.coef_, self.intercept_), self._coding.by_score)

    def _reordered(
        self, model: Coefficients, reorder: Callable[[np.ndarray], np.ndarray]
    ) -> Coefficients:
        order = reorder(np.arange(self._coding.size))
        if len(model.coef) < len(order):  # two classes, whose one output changes sign
            return Coefficients(*(part * (order[1] - order[0]) for part in model))
        return (
            model if (np.diff(order) > 0).all() else Coefficients(*(part[order] for part in model))
        )

    def _outputs(self, X: Any) -> np.ndarray:
        model = self._model()
        return np.asarray(self._read_features(X, reset=False) @ model.coef.T + model.intercept)


class ConvFYClassifier(LinearClassifier):
    """A linear classifier with an L2 penalty, trained for a task's loss.

    Args:
        task: the discrete loss; `ZeroOne()` by default. The rows of a cost matrix without names
            are the classes in sorted order. A function from X to costs per row, such as
            `CostColumns`, serves too.
        strength: how far the task shapes the loss. At 0 this is LogisticRegression followed by
            the Bayes decision. By default it is 1, or 0 with costs per row, so that other costs
            can be given at prediction.
        entropy: "shannon", "squared", "tsallis" or an `Entropy`.
        C: the inverse weight of the penalty, as in LogisticRegression.
        fit_intercept: whether to fit intercepts, which are not penalised.
        tol: the fit stops when no entry of the gradient, on standardised features, is larger.
        max_iter: the limit on L-BFGS iterations. Reaching it gives a ConvergenceWarning.
        warm_start: start from the last fit's model.
        reject_label: what `predict` returns for a rejected row. By default this is "reject" among
            text classes and -1 among numbers, or else the nearest such value that is no class.
        class_prior: each class's share in the population, in sorted order or by name, if the rows
            were resampled. They are weighed back to these shares, in `fit` and in `score`.

    Attributes:
        classes_: the sorted classes, with those that the task names and `y` lacks.
        decisions_: the values that `predict` can return.
        coef_: the weights, as (classes, features), or (1, features) for two classes.
        intercept_: the intercepts.
        task_: the task, with the names and sizes that the targets gave it.
        loss_: the `ConvFY` that was minimised.
        n_iter_: the number of iterations, in an array of length 1.

    >>> from convfy.tasks import Reject
    >>> X, y = [[-2], [-1], [1], [2]], ["low", "low", "high", "high"]
    >>> ConvFYClassifier(Reject(0.3), C=10).fit(X, y).predict([[-2], [0], [2]]).tolist()
    ['low', 'reject', 'high']
    """

    def __init__(
        self,
        task: TaskOrCosts = None,
        *,
        strength: float | None = None,
        entropy: str | Entropy = "shannon",
        C: float = 1.0,
        fit_intercept: bool = True,
        tol: float = 1e-4,
        max_iter: int = 1000,
        warm_start: bool = False,
        reject_label: Any = None,
        class_prior: Any = None,
    ) -> None:
        self.task = task
        self.strength = strength
        self.entropy = entropy
        self.C = C
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.reject_label = reject_label
        self.class_prior = class_prior

    def fit(self, X: Any, y: Any, sample_weight: Any = None, costs: Any = None) -> Self:
        """Fit the model to dense, sparse or DataFrame features."""
        check_scalar(self.warm_start, "warm_start", (bool, np.bool_))
        C = np.inf if np.inf == self.C else positive_number("C", self.C)
        costs = self._training_costs(X, y, costs)
        X = self._read_features(X, reset=True)
        targets = self._read_targets(X, y, sample_weight, costs)
        strength = default_strength(self.strength, costs is not None)
        loss = ConvFY(targets.coding.task, strength, self.entropy)
        resumes = self.warm_start and self.__sklearn_is_fitted__()
        fits = resumes and self.coef_.shape == (targets.n_outputs, X.shape[1])
        problem = LinearFit(X, targets, self._options())
        self._set_model(targets, loss, *problem.run(loss, C, self._model() if fits else None))
        return self
