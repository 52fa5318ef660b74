"""L-BFGS, which a slow fit of few weights restarts in the coordinates of its own curvature."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, optimize

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]

# A curvature costs about as much as one iteration for every ten weights.
_FEW_WEIGHTS, _MIN_ROUND = 600, 25
# Directions in which every row is certain have no curvature, and must not get endless steps.
_DAMPING = 1e-9


class Descent(NamedTuple):
    point: np.ndarray
    steepest: float
    """The largest entry of the gradient there."""
    iterations: int
    has_converged: bool


def descend(
    objective: Objective,
    curvature: Callable[[np.ndarray], np.ndarray],
    start: np.ndarray,
    tol: float,
    max_iter: int,
) -> Descent:
    """Minimise until no entry of the gradient is above `tol`. `curvature` bounds the Hessian.

    Where classes are nearly separable, a few rows hold all the curvature, and plain L-BFGS takes
    thousands of iterations.
    """
    in_a_round = max(_MIN_ROUND, start.size // 4) if start.size <= _FEW_WEIGHTS else max_iter
    result = _lbfgs(objective, start, tol, min(in_a_round, max_iter))
    found = Descent(result.x, np.abs(result.jac).max(), result.nit, result.status == 0)
    while result.status == 1 and not found.has_converged and found.iterations < max_iter:
        steps = min(in_a_round, max_iter - found.iterations)
        found, result = _preconditioned(objective, curvature(found.point), found, tol, steps)
    return found


def _preconditioned(
    objective: Objective, curvature: np.ndarray, start: Descent, tol: float, steps: int
) -> tuple[Descent, Any]:
    values, vectors = linalg.eigh(curvature)
    basis = vectors / np.sqrt(np.maximum(values, 0) + _DAMPING)
    steepest = start.steepest

    def in_basis(step: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal steepest
        value, gradient = objective(start.point + basis @ step)
        steepest = np.abs(gradient).max()
        return value, gradient @ basis

    def stop_if_flat(_: np.ndarray) -> None:
        if steepest <= tol:
            raise StopIteration

    result = _lbfgs(in_basis, np.zeros(len(basis)), 0.0, steps, stop_if_flat)
    has_converged = steepest <= tol or result.status == 0
    point, iterations = start.point + basis @ result.x, start.iterations + result.nit
    return Descent(point, steepest, iterations, has_converged), result


def _lbfgs(
    objective: Objective, start: np.ndarray, tol: float, steps: int, callback: Any = None
) -> Any:
    options = {
        "maxiter": steps,
        "maxfun": 50 * steps,
        "maxls": 50,
        # A long memory halves the steps on skewed data, and is cheap for few weights.
        "maxcor": 30 if start.size <= 10_000 else 10,
        "gtol": tol,
        # This stops a fit only when the objective changes by its own rounding error.
        "ftol": 4 * np.finfo(float).eps,
    }
    return optimize.minimize(
        objective, start, method="L-BFGS-B", jac=True, callback=callback, options=options
    )
