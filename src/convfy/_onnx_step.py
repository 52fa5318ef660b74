"""The step from scores to decisions and probabilities in an ONNX graph, for every exporter.

It is the solvers' own array code, recorded by the ONNX back end.
"""

from collections.abc import Sequence
from typing import Literal

from convfy._arrays import fill_rows
from convfy._arrays.onnx import functions as xp
from convfy._arrays.onnx.backend import in_blocks
from convfy._arrays.types import SameArray
from convfy._solvers.active_set.solver import GeneralSolver
from convfy._solvers.slots import max_slots, rows_at_once
from convfy.loss import ConvFY
from convfy.tasks import Task


def check_exportable(task: Task) -> None:
    """Raise NotImplementedError unless the task has one class in each row, or is `Hamming`."""
    if not task._has_logits:
        raise NotImplementedError(
            f"{type(task).__name__} cannot be exported to ONNX, which serves tasks with one class "
            "in each row, and Hamming"
        )


def solve(
    loss: ConvFY,
    outputs: Sequence[Literal["decide", "probabilities", "logits"]],
    scores: SameArray,
    costs: SameArray = None,
) -> list[SameArray]:
    """Record these methods of the loss's kernel, for symbolic (rows, size) scores."""
    check_exportable(loss.task)
    # ONNX Runtime's maximum passes over NaN, so +inf marks the rows that have no solution.
    scores = xp.where(xp.isnan(scores), xp.inf, scores)
    if costs is not None:
        scores = fill_rows(xp.any(~xp.isfinite(costs), axis=(1, 2)), xp.inf, scores)
    kernel = loss._batch(scores, costs).kernel

    def run(*arrays: SameArray) -> list[SameArray]:
        return [getattr(kernel, name)(*arrays) for name in outputs]

    arrays = [scores] if costs is None else [scores, costs]
    if not isinstance(kernel.solver, GeneralSolver):
        return run(*arrays)
    # This solver holds a loss encoding for each slot of each row.
    return in_blocks(run, arrays, rows_at_once(kernel.problem, max_slots(kernel.problem)))
