"""Checks for a task or an entropy of your own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from convfy._arrays import row_sum
from convfy._arrays.types import Array
from convfy.domains import Cube, Simplex
from convfy.entropies import Entropy
from convfy.loss import ConvFY
from convfy.tasks import SingleLabelTask, Task

__all__ = ["check_entropy", "check_task"]

_TOLERANCE = 1e-9
_DRAWS = 200


def check_task(
    task: Task,
    labels: Any,
    decisions: Any,
    loss: Callable[[Any, Any], float] | None = None,
    size: int | None = None,
) -> None:
    """Raise AssertionError, saying which part is wrong, unless `task` is consistent.

    Args:
        task: the task, at a size small enough to list.
        labels: some labels, along the first axis.
        decisions: all decisions, along the first axis.
        loss: `loss(decision, label)` from its definition. By default this is `task.loss`, which
            the task must then define itself.
        size: the number of scores; by default `task.count_scores(labels)`.

    >>> from convfy.tasks import ZeroOne
    >>> check_task(ZeroOne(), [0, 1, 2], [0, 1, 2], size=3)
    """
    labels, decisions = np.asarray(labels), np.asarray(decisions)
    size = size or task.count_scores(labels)
    if loss is None and type(task).loss is Task.loss:
        raise TypeError(
            "check_task needs the loss from its definition: pass loss=, or define task.loss"
        )
    if loss is None and isinstance(task, SingleLabelTask):
        loss = partial(task.loss, n_classes=size)
    loss = loss or task.loss
    points = _encoded("label_encoding", task.label_encoding, labels, size)
    columns = _encoded("loss_encoding", task.loss_encoding, decisions, size)
    offsets = task.decision_offset(decisions, size) + np.zeros(len(decisions))
    domain = task.domain(size)
    if len(outside := labels[~domain.contains(points)]):
        _fail("domain", f"the encoding of label {outside[0].tolist()} is outside it: {domain.rule}")

    table = np.array([[loss(decision, label) for decision in decisions] for label in labels], float)
    tolerance = _TOLERANCE * max(np.abs(table).max(), np.abs(columns).max())
    rebuilt = points @ columns.T + offsets + np.reshape(task.label_offset(labels, size), (-1, 1))
    if len(wrong := np.argwhere(~(np.abs(rebuilt - table) <= tolerance))):
        row, column = wrong[0]
        _fail(
            "decomposition",
            f"decision {decisions[column].tolist()} has loss {table[row, column]:g} for label "
            f"{labels[row].tolist()}, but the encodings and offsets give {rebuilt[row, column]:g}",
        )

    # A cost matrix leaves its dominated decisions out of the spread.
    spread = np.ptp(columns[getattr(task._for_solvers(size), "useful", slice(None))], axis=0).max()
    if not abs(task.spread(size) - spread) <= tolerance:
        _fail("spread", f"it is {task.spread(size):g}, but the loss encodings vary by {spread:g}")

    # The solver asks about means anywhere in the domain, not only averages of labels.
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(_DRAWS, size)) * rng.choice([0.3, 1, 3], (_DRAWS, 1))
    means = np.vstack([points, ConvFY(task, 0, kernels=False).predict_proba(scores)])
    risks, chosen = means @ columns.T + offsets, _best_decisions(task, means)
    taken = task.risk(chosen, means)
    if len(worse := np.flatnonzero(~(np.abs(taken - risks.min(axis=1)) <= tolerance))):
        row = worse[0]
        _fail(
            "best decision",
            f"for the mean {means[row].round(3).tolist()} it is {chosen[row].tolist()}, of risk "
            f"{taken[row]:g}, but the best of the listed decisions, "
            f"{decisions[risks[row].argmin()].tolist()}, has risk {risks[row].min():g}",
        )


def _encoded(name: str, method: Callable[..., Any], values: np.ndarray, size: int) -> np.ndarray:
    """Call an encoding with one batch axis, and check it with two."""
    result: np.ndarray = np.asarray(method(values, size), float)
    if result.shape != (len(values), size):
        _fail(name, f"it has shape {result.shape} for {len(values)} entries and size {size}")
    if not np.array_equal(method(np.stack([values, values[::-1]]), size), [result, result[::-1]]):
        _fail(name, "it gives another result with two batch axes than with one")
    return result


def _best_decisions(task: Task, means: np.ndarray) -> np.ndarray:
    chosen: np.ndarray = np.asarray(task.best_decision(means))
    if chosen.dtype.kind not in "iu" or len(chosen) != len(means):
        _fail(
            "best decision", f"it must be integers for each mean, got {chosen.dtype} {chosen.shape}"
        )
    return chosen


def check_entropy(entropy: Entropy) -> None:
    """Raise AssertionError, saying which method is wrong, unless `entropy` is consistent.

    >>> from convfy.entropies import Tsallis
    >>> check_entropy(Tsallis())
    """
    points, step = np.linspace(0.02, 0.98, 49), 1e-6

    def derivative(function: Callable[[Array], Array], at: Array) -> np.ndarray:
        return np.asarray((function(at + step) - function(at - step)) / (2 * step))

    def expect(name: str, claim: str, found: Any, wanted: Any) -> None:
        if not np.allclose(found, wanted, rtol=1e-5, atol=1e-7):
            _fail(name, f"{claim}, but is off by up to {np.max(np.abs(found - wanted)):.3g}")

    with np.errstate(all="ignore"):
        if not np.isfinite(entropy.term(np.array([0.0, 1.0]))).all():
            _fail("term", "it must be finite at 0 and at 1")
        slopes = entropy.slope(points)
        apart = slopes - derivative(entropy.term, points)
        expect("slope", "it must be the derivative of term, up to a constant", apart, apart[0])
        if not (derivative(entropy.slope, points) > 0).all():
            _fail("term", "it must be strongly convex, but its slope does not rise everywhere")
        expect("probability", "it must invert slope", entropy.probability(slopes), points)
        expect(
            "probability",
            "it must be 0 far down",
            entropy.probability(np.array([-np.inf, -1e9])),
            0,
        )
        claim = "it must be the derivative of probability"
        expect(
            "curvature", claim, entropy.curvature(points), derivative(entropy.probability, slopes)
        )
        expect("curvature", "it must be 0 at 0", entropy.curvature(np.zeros(1)), 0)

        scores, vectors = np.random.default_rng(0).normal(size=(2, _DRAWS, 5))
        centred = scores - scores.max(axis=1, keepdims=True)
        total = row_sum(entropy.probability(centred - entropy.threshold(centred, 0.4)))
        expect("threshold", "the probabilities must sum to the mass", total, 0.4)
        for name, domain in (("normalize", Simplex()), ("a binary_ method", Cube())):
            value, mean = domain.conjugate(entropy, scores)
            ahead, behind = (domain.conjugate(entropy, scores + h * vectors) for h in (step, -step))
            slope, bend = ((a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True))
            attained = (scores * mean).sum(axis=1) - domain.entropy(entropy, mean)
            expect(name, "the mean must attain the maximum", value, attained)
            expect(name, "the mean must be the maximum's gradient", (mean * vectors).sum(1), slope)
            expect(
                name,
                "the curvature must match the mean's",
                domain.hvp(entropy, mean, vectors),
                bend,
            )


def _fail(part: str, reason: str) -> None:
    raise AssertionError(f"wrong {part}: {reason}")
