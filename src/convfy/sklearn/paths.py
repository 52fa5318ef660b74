"""Following warm-started paths over `C`, in every fold at once."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.parallel import Parallel, delayed

from convfy.blending import blend_weights
from convfy.loss import ConvFY
from convfy.sklearn.folds import Fold
from convfy.sklearn.linear import Linear, LinearFit, Options
from convfy.sklearn.training import TrainingLabels

# Fits past this rise of the held-out surrogate loss are the slowest, and add little to a blend.
_OVERFITTED = 1.1
# Below this value of C * rows * variance, the penalty may still hide a feature with a small unit.
_FREE_FEATURE = 10
# On a few hundred rows the task's loss cannot rule out a bad C, but the surrogate loss can. This
# power halves a weight for each fifth by which the surrogate loss is above its path's least.
_SURROGATE_POWER = 4
# A weight under this share of the heaviest is not worth a fit.
_LEAST_SHARE = 0.1


class Candidate(NamedTuple):
    """One strength and `C`, by their indices, with its results on the folds' held-out rows."""

    place: tuple[int, int]
    fold_losses: list[np.ndarray]
    """The task's loss of each row, for each fold."""
    task_loss: float
    surrogate: float


def follow_paths(
    X: Any,
    targets: TrainingLabels,
    folds: list[Fold],
    losses: list[ConvFY],
    Cs: np.ndarray,
    options: Options,
    least_sum_of_squares: float,
    n_jobs: int | None,
) -> Iterator[Candidate]:
    """Yield each loss's candidates from the smallest `C` up, until its models clearly overfit.

    `least_sum_of_squares` is that of `LinearFit` on all rows.
    """
    weights = np.concatenate([targets.weights[test] for _, test in folds])
    free_from = _FREE_FEATURE / least_sum_of_squares
    problems = [LinearFit(X[train], targets[train], options) for train, _ in folds]
    starts: dict[int, list[Linear | None]] = {i: [None] * len(folds) for i in range(len(losses))}
    least = np.full((len(losses), 2), np.inf)
    with Parallel(n_jobs) as parallel:
        for step, C in enumerate(Cs):
            results = iter(
                parallel(
                    delayed(_step)(problem, X[test], targets[test], losses[index], C, start)
                    for index, models in starts.items()
                    for problem, (_, test), start in zip(problems, folds, models, strict=True)
                )
            )
            for index in list(starts):
                models, rows = zip(*(next(results) for _ in folds), strict=True)
                means = np.average(np.hstack(rows), axis=1, weights=weights)
                yield Candidate((index, step), [part[0] for part in rows], *means)
                starts[index], least[index] = list(models), np.minimum(least[index], means)
                if free_from <= C and (means > least[index] * [1, _OVERFITTED]).all():
                    del starts[index]


def path_weights(candidates: list[Candidate], row_weights: np.ndarray) -> np.ndarray:
    """Return `blend_weights`, moved along each path towards its least surrogate loss."""
    losses = np.array([np.concatenate(it.fold_losses) for it in candidates])
    weights, seen = blend_weights(losses, row_weights), set()
    least: dict[int, float] = {}
    for index, candidate in sorted(enumerate(candidates), key=lambda pair: pair[1].surrogate):
        path = candidate.place[0]
        if candidate.surrogate > least.setdefault(path, candidate.surrogate):
            weights[index] *= (least[path] / candidate.surrogate) ** _SURROGATE_POWER
        # Values of C with the same results, as at the ends of a grid, count as one.
        results = path, losses[index, row_weights > 0].tobytes()
        weights[index] *= results not in seen
        seen.add(results)
    weights[weights < _LEAST_SHARE * weights.max()] = 0
    return np.asarray(weights / weights.sum())


def _step(
    problem: LinearFit,
    X: Any,
    held_out: TrainingLabels,
    loss: ConvFY,
    C: float,
    start: Linear | None,
) -> tuple[Linear, np.ndarray]:
    """Return the fold's model, and the task's and the surrogate loss of each held-out row."""
    model, _ = problem.run(loss, C, start, warn=False)
    return model, held_out.row_losses(loss, X @ model.coef.T + model.intercept)
