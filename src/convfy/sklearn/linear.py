"""Fitting a linear model with an L2 penalty by L-BFGS."""

import warnings
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.sparsefuncs import mean_variance_axis
from threadpoolctl import ThreadpoolController

from convfy.loss import ConvFY
from convfy.threads import Threads

# A class without rows starts so unlikely that its gradient is below any sensible tolerance.
_PRIOR_OF_ABSENT_CLASS = 1e-12
# A block's scores and gradients, 256 KiB each, stay in the cache from one product to the next.
_SCORES_IN_BLOCK = 2**15

_thread_pools = cache(ThreadpoolController)


class Linear(NamedTuple):
    """Weights as (outputs, features), and intercepts. Two classes share one output."""

    coef: np.ndarray
    intercept: np.ndarray


def scores_from_outputs(outputs: np.ndarray) -> np.ndarray:
    """Give two classes the scores (-output / 2, output / 2); pass other outputs through."""
    return np.multiply(outputs, [-0.5, 0.5]) if outputs.shape[1] == 1 else outputs


def _outputs_from_scores(scores: np.ndarray) -> np.ndarray:
    return scores[..., 1:] - scores[..., :1] if scores.shape[-1] == 2 else scores


def prior_scores(loss: ConvFY, labels: np.ndarray, weights: np.ndarray, size: int) -> np.ndarray:
    """Return the best constant scores: those whose mean is the class prior."""
    prior = np.bincount(labels, weights, size) / weights.sum()
    scores: np.ndarray = loss.scores_for(np.maximum(prior, _PRIOR_OF_ABSENT_CLASS))
    return scores - scores.mean()


class _Block(NamedTuple):
    X: Any
    labels: np.ndarray
    shares: np.ndarray
    """The rows' weights, which sum to 1 over all blocks."""

    def sums(self, loss: ConvFY, coef: np.ndarray, intercept: np.ndarray) -> tuple[Any, Any, Any]:
        """Return this block's part of the mean loss, and of its gradient in both arguments."""
        outputs = self.X @ coef
        outputs += intercept
        values, grads = loss.value_and_grad(scores_from_outputs(outputs), self.labels)
        grads = grads[:, 1:] if outputs.shape[1] == 1 else grads
        by_intercept = self.shares @ grads
        grads *= self.shares[:, None]
        return values @ self.shares, self.X.T @ grads, by_intercept


class LinearFit:
    """The objective `C * sum(weight * loss) + |coef|^2 / 2` on one training set.

    L-BFGS works on the weights of centred and rescaled features. That moves no optimum, but it
    makes the number of iterations, and the meaning of `tol`, independent of the features' units.
    """

    def __init__(
        self, X: Any, labels: np.ndarray, weights: np.ndarray, size: int, fit_intercept: bool
    ) -> None:
        self._labels, self._size, self._fit_intercept = labels, size, fit_intercept
        self._total = weights.sum()
        self._shares = shares = weights / self._total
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
            len(labels) * size // _SCORES_IN_BLOCK, max(2, X.size // (8 * X.shape[1] * size))
        )
        edges = np.linspace(0, len(labels), max(count, 1) + 1).astype(int)
        self._blocks = [_Block(X[a:b], labels[a:b], shares[a:b]) for a, b in pairwise(edges)]

    def _sums(self, loss: ConvFY, coef: np.ndarray, intercept: np.ndarray) -> list[Any]:
        parts: list[Any] = [None] * len(self._blocks)

        blocks, threads = iter(range(len(parts))), Threads()

        def work() -> None:
            for index in blocks:
                parts[index] = self._blocks[index].sums(loss, coef, intercept)

        threads.share(work, min(threads.limit(), len(parts)))
        return [sum(column) for column in zip(*parts, strict=True)]

    def start(self, loss: ConvFY) -> Linear:
        """Return the model with no weights, and intercepts at the scores for the class prior."""
        scores = prior_scores(loss, self._labels, self._shares, self._size) * self._fit_intercept
        intercept = _outputs_from_scores(scores)
        return Linear(np.zeros((len(intercept), len(self._means))), intercept)

    def run(
        self, loss: ConvFY, C: float, start: Linear, tol: float, max_iter: int
    ) -> tuple[Linear, int]:
        """Return the fitted model and the number of iterations."""
        penalty = 1 / (C * self._total)
        # The loss's curvature in one score is about 1 / classes.
        units = np.sqrt(self._variances + penalty * self._size)
        units[units == 0] = 1
        shape = (len(units) + 1, len(start.intercept))

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            coef, intercept = flat.reshape(shape)[:-1] / units[:, None], flat[-shape[1] :]
            value, by_coef, by_intercept = self._sums(
                loss, coef, intercept - self._means_left @ coef
            )
            by_coef += penalty * coef - np.outer(self._means_left, by_intercept)
            gradient = np.vstack([by_coef / units[:, None], by_intercept * self._fit_intercept])
            return value + penalty * np.vdot(coef, coef) / 2, gradient.ravel()

        intercept = (start.intercept + start.coef @ self._means) * self._fit_intercept
        # The blocks already use every core, and idle BLAS threads would spin on them.
        with _thread_pools().limit(limits=1, user_api="blas"):
            result = optimize.minimize(
                objective,
                np.vstack([start.coef.T * units[:, None], intercept]).ravel(),
                method="L-BFGS-B",
                jac=True,
                # The line search's limit and ftol are those of LogisticRegression.
                options={
                    "maxiter": max_iter,
                    "maxfun": 50 * max_iter,
                    "maxls": 50,
                    "gtol": tol,
                    "ftol": 64 * np.finfo(float).eps,
                },
            )
        if result.status != 0:
            warnings.warn(
                f"L-BFGS stopped after {result.nit} iterations (max_iter={max_iter}) with a "
                f"gradient of {np.abs(result.jac).max():.2g}, above tol={tol}. Raise max_iter or "
                "tol, or lower C or the strength.",
                ConvergenceWarning,
                stacklevel=4,
            )
        coef = np.ascontiguousarray((result.x.reshape(shape)[:-1] / units[:, None]).T)
        return Linear(coef, result.x[-shape[1] :] - coef @ self._means), int(result.nit)
