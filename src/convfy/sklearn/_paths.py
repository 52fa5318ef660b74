"""Following warm-started paths over `C`, in every fold at once."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.parallel import delayed

from convfy._estimators.training import TrainingLabels
from convfy._estimators.tuning import Fold
from convfy.blending import blend_weights, losses_tie
from convfy.loss import ConvFY
from convfy.sklearn._linear import Coefficients, FitOptions, LinearFit

# Fits past this rise of the held-out surrogate loss are the slowest, and add little to a blend.
_OVERFITTED = 1.1
# Each candidate keeps this many held-out scores, which is plenty to calibrate two numbers.
_SCORES_KEPT = 2**19
# On a few hundred rows the task's loss cannot rule out a bad C, but the surrogate loss can. This
# power halves a weight for each fifth by which the surrogate loss is above its path's least.
_SURROGATE_POWER = 4
# A weight under this share of the heaviest is not worth a fit.
_MIN_SHARE = 0.1


class Candidate(NamedTuple):
    """One strength and `C`, by their indices, with its results on the folds' held-out rows."""

    place: tuple[int, int]
    fold_losses: list[np.ndarray]
    """The task's loss of each row, for each fold."""
    task_loss: float
    surrogate: float
    outputs: np.ndarray
    """The models' outputs for `Paths.sample`."""


class _Path:
    """One loss, with the folds' models at its latest and at its best `C`."""

    def __init__(self, loss: ConvFY, starts: list[Any]) -> None:
        self.loss, self.latest, self.best_models = loss, starts, starts
        self.candidates: list[Candidate] = []

    @property
    def best(self) -> Candidate:
        return min(self.candidates, key=lambda it: (it.task_loss, it.surrogate))

    def has_overfitted(self) -> bool:
        least = np.min([(it.task_loss, it.surrogate) for it in self.candidates], axis=0)
        last = self.candidates[-1]
        return bool(last.task_loss > least[0] and last.surrogate > _OVERFITTED * least[1])


class Paths:
    """The candidates so far. `free_from` is the `C` before which no path ends."""

    def __init__(
        self,
        X: Any,
        targets: TrainingLabels,
        folds: list[Fold],
        Cs: np.ndarray,
        options: FitOptions,
        free_from: float,
        run: Callable[[Iterable[Any]], list[Any]],
    ) -> None:
        self._X, self._targets, self._folds, self._Cs = X, targets, folds, Cs
        self._free_from, self._run, self._paths = free_from, run, list[_Path]()
        self._problems = [LinearFit(X[train], targets[train], options) for train, _ in folds]
        rows = np.concatenate([test for _, test in folds])
        self._weights = targets.weights[rows]
        # A class that a fold's training rows lack says nothing of the final model's probabilities.
        labels = targets.labels if targets.labels.ndim == 1 else np.zeros(len(targets.labels))
        is_seen = np.concatenate([np.isin(labels[test], labels[train]) for train, test in folds])
        self._sampled = np.random.default_rng(0).permutation(np.flatnonzero(is_seen))
        self._sampled = self._sampled[: _SCORES_KEPT // targets.n_outputs + 1]
        self.sample = rows[self._sampled]
        """The held-out rows, or some of them if they are many."""

    @property
    def losses(self) -> list[ConvFY]:
        return [path.loss for path in self._paths]

    @property
    def candidates(self) -> list[Candidate]:
        """All of them, by rising `C` and then by strength."""
        found = (it for path in self._paths for it in path.candidates)
        return sorted(found, key=lambda it: it.place[::-1])

    def follow(self, losses: list[ConvFY], stride: int, first: int = 0, starts: Any = None) -> None:
        """Try every `stride`th `C` from `first` up, until each loss's models clearly overfit.

        With a stride of 2, then also try the two values beside each one's best.
        """
        added = list(range(len(self._paths), len(self._paths) + len(losses)))
        self._paths += [_Path(loss, starts or [None] * len(self._folds)) for loss in losses]
        going = added
        for step in range(first, len(self._Cs), stride):
            self._visit([(index, step) for index in going])
            if self._Cs[step] >= self._free_from:
                going = [index for index in going if not self._paths[index].has_overfitted()]
        beside = []
        for index in added if stride > 1 else ():
            path = self._paths[index]
            path.latest, step = path.best_models, path.best.place[1]
            beside += [(index, it) for it in (step - 1, step + 1) if 0 <= it < len(self._Cs)]
        self._visit(beside)

    def climb(self, loss: ConvFY, stride: int) -> bool:
        """If the strongest loss so far is the best, follow a stronger one and return True."""
        *lower, top = self._paths
        least = min(path.best.task_loss for path in lower)
        if top.best.task_loss > least or losses_tie(top.best.task_loss, least):
            return False
        # The best C grows with the strength, and so do the scores.
        growth = (loss.strength / top.loss.strength) ** 0.5
        starts = [
            Coefficients(growth * coef, growth * intercept) for coef, intercept in top.best_models
        ]
        self.follow([loss], stride, top.best.place[1], starts)
        return True

    def _visit(self, places: list[tuple[int, int]]) -> None:
        X, targets = self._X, self._targets
        for index, step in places:
            path = self._paths[index]
            steps = (
                delayed(_step)(problem, X[test], targets[test], path.loss, self._Cs[step], start)
                for problem, (_, test), start in zip(
                    self._problems, self._folds, path.latest, strict=True
                )
            )
            models, outputs, rows = zip(*self._run(steps), strict=True)
            task_loss, surrogate = np.average(np.hstack(rows), axis=1, weights=self._weights)
            kept = np.concatenate(outputs)[self._sampled]
            path.candidates.append(
                Candidate((index, step), [it[0] for it in rows], task_loss, surrogate, kept)
            )
            path.latest = list(models)
            if path.best is path.candidates[-1]:
                path.best_models = path.latest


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
        if results in seen:
            weights[index] = 0
        seen.add(results)
    weights[weights < _MIN_SHARE * weights.max()] = 0
    return np.asarray(weights / weights.sum())


def _step(
    problem: LinearFit,
    X: Any,
    held_out: TrainingLabels,
    loss: ConvFY,
    C: float,
    start: Coefficients | None,
) -> tuple[Coefficients, np.ndarray, np.ndarray]:
    """Return the fold's model, and the outputs and both losses of the held-out rows."""
    model, _ = problem.run(loss, C, start, warn=False)
    outputs = X @ model.coef.T + model.intercept
    return model, outputs, held_out.row_losses(loss, outputs)
