"""Costs that differ by row."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convfy._arrays import (
    backend_of,
    cast,
    fill_rows,
    matmul,
    namespace,
    pick,
    positions,
    take,
    widen,
)
from convfy._arrays.types import Array, SameArray
from convfy._checks import raise_if_any
from convfy.tasks._single_label import SingleLabelTask


class RowCosts(NamedTuple):
    """Checked costs in the form that solvers take. A fit makes them once for all its steps."""

    table: SameArray
    """[row, decision, class], in units of the row's spread."""
    spread: SameArray
    """Each row's spread, which is also its weight; 0 if one decision is best for every class."""


def read_row_costs(costs: SameArray) -> RowCosts:
    """Check (rows, classes, decisions) costs, and drop each row's dominated decisions."""
    if isinstance(costs, RowCosts):
        return costs
    xp = namespace(costs)
    costs = widen(backend_of(costs).undifferentiated(costs, "costs"))
    bad = ~xp.isfinite(costs)
    raise_if_any(bad, "costs", costs, "costs must be finite")
    columns = xp.matrix_transpose(xp.where(bad, 0.0, costs))
    decisions = positions(columns.shape[1], columns)
    dominated = xp.zeros_like(columns[..., 0]) > 0
    for rival in range(columns.shape[1]):
        lead = columns - columns[:, rival, None]
        beats = xp.any(lead > 0, axis=-1) | (decisions > rival)
        dominated = dominated | (xp.all(lead >= 0, axis=-1) & beats)
    least = xp.min(columns, axis=1, keepdims=True)
    spread = xp.max(fill_rows(dominated, 0.0, columns - least), axis=(1, 2))
    unit = fill_rows(spread > 0, spread, xp.ones_like(spread) * xp.inf)[:, None, None]
    # Two spreads above the least cost, a decision is never taken.
    table = fill_rows(dominated, least / unit + 2, columns / unit)
    return RowCosts(table, fill_rows(xp.any(bad, axis=(1, 2)), xp.nan, spread))


@dataclass(frozen=True)
class RowTables(SingleLabelTask):
    """The task of one batch with `RowCosts.table`. Its arrays have the rows on their first axis.

    Without a table it is the hashable part of that task.
    """

    n_decisions: int
    table: SameArray = None

    def spread(self, size: int) -> float:
        return 1.0

    def _least_losses(self, size: int) -> np.ndarray:
        return np.zeros(size)  # `Problem.class_entropies` adds each row's own

    def count_decisions(self, size: int) -> int:
        return self.n_decisions

    def loss_encoding(self, decisions: Array, size: int) -> Array:
        return (pick if decisions.ndim == 1 else take)(self.table, decisions)

    def class_loss(self, decisions: Array, classes: Array, size: int | None) -> Array:
        return pick(pick(self.table, decisions), classes)

    def best_decision(self, mean: Array) -> Array:
        risks = matmul(self.table, cast(mean, self.table.dtype)[:, :, None])[..., 0]
        return backend_of(mean).xp.argmin(risks, axis=-1)
