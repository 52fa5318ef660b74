"""The regret bound, beside points that come close to it."""

import numpy as np
from matplotlib.figure import Figure

from convfy.loss import ConvFY
from convfy.plots._canvas import panels
from convfy.tasks import SingleLabelTask, ZeroOne

_POINTS = 1500
_DECADES = 3
# Leaves two means so close that the gap between them is lost among the regrets that are drawn.
_HALVINGS = 40


def regret_bound(
    task: SingleLabelTask | None = None, *, strength: float = 1.0, n_classes: int | None = None
) -> Figure:
    """Plot target regret against surrogate regret, for cross-entropy and for this loss.

    Each point has a true mean just on one side of a decision boundary, and scores that take the
    decision of the other side. The lines bound all points: Pinsker's inequality, with slope 1/2,
    and this loss's bound for the lightest decision that the link took, with slope 1.

    Args:
        task: a task with one class in each row; `ZeroOne()` by default.
        strength: that of this loss, above 0.
        n_classes: by default the task's own number, or else 3.

    >>> regret_bound().axes[0].get_xscale()
    'log'
    """
    task = ZeroOne() if task is None else task
    if not isinstance(task, SingleLabelTask):
        raise TypeError(f"task must have one class in each row, got {task}")
    if not strength > 0:
        raise ValueError(f"strength must be above 0 for a linear bound, got {strength}")
    size, rng = n_classes or task.size or 3, np.random.default_rng(0)
    start, inner, outer = _across_boundaries(task, size, rng)
    truth = inner + (start - inner) * 10 ** rng.uniform(-_DECADES, 0, (len(start), 1))
    # From halfway along the scores' jump at the boundary, where the link turns, to well beyond.
    jump = 0.5 + 0.5 * rng.random((len(start), 1)) ** 3
    noise = rng.normal(size=truth.shape) * np.abs(truth - inner).max(axis=1, keepdims=True)

    figure, axes = panels()
    for weight, colour, name in ((0, "C1", "cross-entropy"), (strength, "C0", "convfy")):
        loss = ConvFY(task, weight)
        scores = (1 - jump) * loss.scores_for(inner) + jump * loss.scores_for(outer) + noise
        regret = loss.regret(scores, truth)
        target, surrogate, bound = (part[regret.target > 0] for part in regret)
        axes.loglog(surrogate, target, ".", color=colour, markersize=2.5, alpha=0.5)
        ends = np.quantile(surrogate, [0.01, 0.97])
        line = ends * (bound / surrogate).max() if weight else task.spread(size) * (2 * ends) ** 0.5
        axes.loglog(ends, line, color=colour, label=f"{name}: slope {'1' if weight else '½'}")
    axes.set(xlabel="surrogate regret", ylabel="target regret")
    axes.set_ylim(bottom=task.spread(size) * 10.0 ** -(_DECADES + 1))
    axes.set_xlim(left=10.0 ** -(2 * _DECADES + 3))
    axes.legend(title="worst case", frameon=False, loc="upper left")
    return figure


def _across_boundaries(
    task: SingleLabelTask, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return random means, and for each a mean on either side of the edge of its region."""
    task.check_size(size)
    # Some regions lie in the middle of the simplex, and others in a corner.
    draws = [rng.dirichlet(np.full(size, total / size), 8 * _POINTS) for total in (0.4, 3)]
    start, outer = rng.permutation(np.vstack(draws)).reshape(2, -1, size)
    decisions = task.decide(start)

    def has_left(means: np.ndarray) -> np.ndarray:
        return np.asarray(task.risk(decisions, means) > task.risk(task.decide(means), means))

    if not len(crosses := np.flatnonzero(has_left(outer))[:_POINTS]):
        raise ValueError(f"random means nearly all have the same Bayes decision under {task}")
    start, outer, decisions = start[crosses], outer[crosses], decisions[crosses]
    inner = start
    for _ in range(_HALVINGS):
        middle = (inner + outer) / 2
        left = has_left(middle)[:, None]
        inner, outer = np.where(left, inner, middle), np.where(left, middle, outer)
    return start, inner, outer
