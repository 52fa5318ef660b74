"""Fitting a linear model with an L2 penalty by L-BFGS."""

import warnings
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.sparsefuncs import mean_variance_axis
from threadpoolctl import ThreadpoolController

from convfy._arrays.threads import Threads
from convfy._estimators.training import TrainingLabels, scores_from_outputs
from convfy.loss import ConvFY
from convfy.sklearn._descent import descend
from convfy.tasks import SingleLabelTask

# A block's scores and gradients, 256 KiB each, stay in the cache from one product to the next.
_SCORES_IN_BLOCK = 2**15
# Below this value of C * rows * variance, the penalty may still hide a feature with a small unit.
_FREE_FEATURE = 10

_thread_pools = cache(ThreadpoolController)


class Coefficients(NamedTuple):
    """Weights as (outputs, features), and intercepts. Two classes share one output."""

    coef: np.ndarray
    intercept: np.ndarray


class FitOptions(NamedTuple):
    fit_intercept: bool
    tol: float
    max_iter: int


class _Block(NamedTuple):
    X: Any
    targets: TrainingLabels

    def sums(self, loss: ConvFY, coef: np.ndarray, intercept: np.ndarray) -> tuple[Any, Any, Any]:
        """Return this block's part of the total loss, and of its gradient in both arguments."""
        outputs, weights = self.X @ coef, self.targets.weights
        outputs += intercept
        values, grads = self.targets.value_and_grad(loss, outputs)
        by_intercept = weights @ grads
        grads *= weights[:, None]
        return values @ weights, self.X.T @ grads, by_intercept

    def curvature(self, loss: ConvFY, parameters: np.ndarray, means: np.ndarray) -> Any:
        """Return this block's part of a bound on the Hessian, for centred features and a 1."""
        (width, outputs), size = parameters.shape, self.targets.coding.size
        total, step = np.zeros((width * outputs, width * outputs)), _SCORES_IN_BLOCK // size + 1
        for start in range(0, self.X.shape[0], step):
            X, targets = self.X[start : start + step], self.targets[start : start + step]
            X = np.c_[(X.toarray() if sparse.issparse(X) else X) - means, np.ones(X.shape[0])]
            batch = loss._batch(scores_from_outputs(X @ parameters, size), targets.costs_for(loss))
            mean = batch.kernel.mean(batch.rows, batch.row_costs)[1]
            weights = targets.weights_for(loss)
            for output in range(outputs):
                column = batch.problem.base_hvp(mean, np.eye(size)[output - outputs])[:, -outputs:]
                products = X[:, :, None] * (weights[:, None] * column)[:, None]
                total[output::outputs] += X.T @ products.reshape(len(X), -1)
        return total


class LinearFit:
    """The objective `C * sum(weight * loss) + |coef|^2 / 2` on one training set.

    L-BFGS works on the weights of centred and rescaled features. That moves no optimum, but it
    makes the number of iterations, and the meaning of `tol`, independent of the features' units.
    """

    def __init__(self, X: Any, targets: TrainingLabels, options: FitOptions) -> None:
        self._targets, self._options, fit_intercept = targets, options, options.fit_intercept
        self._total, size = targets.weights.sum(), targets.coding.size
        shares = targets.weights / self._total
        if sparse.issparse(X):
            X = X.astype(np.float64, copy=False)
            means, variances = mean_variance_axis(X, axis=0, weights=shares)
            self._means = self._means_left = means * fit_intercept
            self._variances = variances + (means - self._means) ** 2
        else:
            # Centring a copy keeps the precision of features that are far from 0.
            self._means = (shares @ X) * fit_intercept
            X = np.subtract(X, self._means, order="C")
            self._variances = np.einsum("i,ij,ij->j", shares, X, X)
            self._means_left = np.zeros_like(self._means)
        # Each block has a gradient of its own, so wide data gets fewer of them.
        count = min(
            len(shares) * size // _SCORES_IN_BLOCK, max(2, X.size // (8 * X.shape[1] * size))
        )
        edges = np.linspace(0, len(shares), max(count, 1) + 1).astype(int)
        self._blocks = [_Block(X[a:b], targets[a:b]) for a, b in pairwise(edges)]

    def _sums(self, loss: ConvFY, coef: np.ndarray, intercept: np.ndarray) -> list[Any]:
        parts: list[Any] = [None] * len(self._blocks)
        blocks, threads = iter(range(len(parts))), Threads()

        def work() -> None:
            for index in blocks:
                parts[index] = self._blocks[index].sums(loss, coef, intercept)

        threads.share(work, min(threads.limit(), len(parts)))
        return [sum(column) / self._total for column in zip(*parts, strict=True)]

    def free_from(self, most_C: float) -> float:
        """Return the C from which the penalty hides no feature that can count by `most_C`."""
        # Rounding the mean leaves a constant feature a variance of about its epsilon squared.
        squares = self._total * self._variances[self._variances > (1e-12 * self._means) ** 2]
        return float(
            _FREE_FEATURE / squares[squares * most_C > 1 / _FREE_FEATURE].min(initial=np.inf)
        )

    def run(
        self, loss: ConvFY, C: float, start: Coefficients | None = None, warn: bool = True
    ) -> tuple[Coefficients, int]:
        """Return the fitted model and the number of iterations. By default, start at the prior."""
        fit_intercept, tol, max_iter = self._options
        if start is None:
            intercept = self._targets.start(loss) * fit_intercept
            start = Coefficients(np.zeros((len(intercept), len(self._means))), intercept)
        penalty = 1 / (C * self._total)
        # The prior gives a rough curvature for each output; one row's share is added as a floor.
        prior = self._targets.prior(loss)[-len(start.intercept) :]
        curvature = prior * (1 - prior) + 1 / self._total
        curvatures = np.vstack([np.outer(self._variances, curvature) + penalty, curvature])
        units = np.sqrt(np.where(curvatures > 0, curvatures / curvature.max(), 1))

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            parameters = flat.reshape(units.shape) / units
            coef, intercept = parameters[:-1], parameters[-1]
            value, by_coef, by_intercept = self._sums(
                loss, coef, intercept - self._means_left @ coef
            )
            by_coef += penalty * coef - np.outer(self._means_left, by_intercept)
            gradient = np.vstack([by_coef, by_intercept * fit_intercept]) / units
            return value + penalty * np.vdot(coef, coef) / 2, gradient.ravel()

        def bound_on_hessian(flat: np.ndarray) -> np.ndarray:
            parameters = flat.reshape(units.shape) / units
            bound = sum(it.curvature(loss, parameters, self._means_left) for it in self._blocks)
            bound = bound / self._total + np.diag(
                penalty * (np.arange(flat.size) < flat.size - len(prior))
            )
            if not fit_intercept:
                bound[-len(prior) :] = bound[:, -len(prior) :] = 0
            return np.asarray(bound / np.outer(units, units))

        intercept = (start.intercept + start.coef @ self._means) * fit_intercept
        # The blocks already use every core, and idle BLAS threads would spin on them.
        with _thread_pools().limit(limits=1, user_api="blas"):
            first = (np.vstack([start.coef.T, intercept]) * units).ravel()
            result = descend(objective, bound_on_hessian, first, tol, max_iter)
        if warn and not result.has_converged:
            warnings.warn(
                f"L-BFGS stopped after {result.iterations} iterations (max_iter={max_iter}) with a "
                f"gradient of {result.steepest:.2g}, above tol={tol}. Raise max_iter or "
                "tol, or lower C or the strength.",
                ConvergenceWarning,
                stacklevel=4,
            )
        parameters = result.point.reshape(units.shape) / units
        coef = np.ascontiguousarray(parameters[:-1].T)
        intercept = parameters[-1] - coef @ self._means
        if isinstance(loss.task, SingleLabelTask) and len(intercept) > 1:
            intercept -= intercept.mean()  # a common shift is free
        return Coefficients(coef, intercept), int(result.iterations)
