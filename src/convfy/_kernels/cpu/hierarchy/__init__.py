"""A hierarchy on the CPU, with a row in each lane. `_solvers.hierarchy` has the formulas."""

import math
from typing import Any

import numpy as np

from convfy._kernels.cpu.hierarchy.back_off import solve_with_back_off
from convfy._kernels.cpu.hierarchy.newton import solve
from convfy._kernels.cpu.hierarchy.nodes import (
    AMOUNT,
    ANCHORS,
    DECISION,
    GAP,
    HEAD,
    MAX_STEPS,
    N_LEAVES,
    N_NODES,
    NODE,
    SCALE,
    TIE,
    VECTORS,
    numbers_of_leaf,
    vectors_of,
)
from convfy._kernels.cpu.program import Effort, TaskStages
from convfy._kernels.cpu.runtime.compiling import inlined
from convfy._kernels.cpu.runtime.memory import as_scalars
from convfy._kernels.cpu.runtime.simd import full, lane, lanes, maximum, minimum, where
from convfy._kernels.cpu.ties import margin_share
from convfy._kernels.cpu.tile import FACTOR, Tile
from convfy._problem import Problem
from convfy._solvers import limits
from convfy.entropies import Shannon
from convfy.tasks import Hierarchy

# Past the first, float32 cannot close the gap. Past the second, back-off's odds would overflow.
_MAX_STRENGTH_IN_FLOAT32, _MAX_STRENGTH = 16, 300
# In edges. It must stay under the lead that breaking a tie gives.
_GAP_IN_FLOAT32 = 4e-6


def stages_for(problem: Problem, effort: Effort) -> TaskStages | None:
    task = problem.task
    assert isinstance(task, Hierarchy)
    if problem.entropy != Shannon() or (task.back_off and problem.strength > _MAX_STRENGTH):
        return None
    tree, decisions = task._decision_tree
    tolerances = limits.tolerances(problem.strength, np.finfo(effort.dtype).eps)
    is_narrow = effort.dtype == np.float32
    head = np.zeros(HEAD)
    head[[N_NODES, N_LEAVES, SCALE]] = len(tree.lengths), tree.n_leaves, problem.scale
    head[GAP] = _GAP_IN_FLOAT32 if is_narrow else tolerances.gap
    head[TIE] = tolerances.tie
    # The rows that need more go to float64, and then to the interior-point method.
    head[MAX_STEPS] = limits.PATIENCE * (1 if is_narrow else 4)
    by_node = np.column_stack(
        [
            1 + tree.child_counts.cumsum() - tree.child_counts,
            tree.child_counts,
            np.where(tree.leaf_numbers < task.size, tree.leaf_numbers, -1),
            tree.lengths,
            tree.detours / 2,
            np.exp(problem.scale * tree.lengths * task.back_off),
        ]
    )
    by_leaf = np.column_stack(
        [np.argsort(tree.leaf_numbers)[-tree.n_leaves :], decisions, task._anchors]
    )
    return TaskStages(
        solve_with_back_off if task.back_off else solve,
        decide,
        break_ties,
        settings=np.concatenate([head, by_node.ravel(), by_leaf.ravel()]),
        scratch=VECTORS * len(tree.lengths),
        wide_from=math.inf,
        needs_float64=problem.strength > _MAX_STRENGTH_IN_FLOAT32,
        nanoseconds_per_score=4 if task.back_off else 12,
    )


@inlined
def _heaviest(tile: Tile) -> Any:
    """Return the first leaf that ties with the heaviest, and its `margin_share`."""
    top = second = leaf = full(tile.row, 0.0)
    for index in range(int(tile.settings[N_LEAVES])):
        amount = vectors_of(tile, int(numbers_of_leaf(tile, index)[NODE]))[AMOUNT]
        top, second = maximum(amount, top), maximum(minimum(amount, top), second)
    least, whole = top * (1 - tile.settings[TIE]), 2 * tile.settings[SCALE]
    for index in range(int(tile.settings[N_LEAVES]) - 1, -1, -1):
        amount = vectors_of(tile, int(numbers_of_leaf(tile, index)[NODE]))[AMOUNT]
        leaf = where(amount >= least, index, leaf)
    return leaf, margin_share(top / whole, second / whole)


def decide(tile: Tile) -> None:
    leaf = _heaviest(tile)[0]
    for row in range(lanes(tile.row)):
        as_scalars(tile.mean)[row] = numbers_of_leaf(tile, int(lane(leaf, row)))[DECISION]
    tile.row[FACTOR] = full(leaf, 1.0)


def break_ties(tile: Tile) -> None:
    leaf, share = _heaviest(tile)
    mean, height = as_scalars(tile.mean), lanes(tile.row)
    for row in range(height):
        own, part = (
            numbers_of_leaf(tile, int(lane(leaf, row))),
            tile.plan.nudge * lane(share, row) / 3,
        )
        factor, added = lane(tile.row[FACTOR], row), 0.0
        for anchor in range(ANCHORS, ANCHORS + 3):
            place = int(own[anchor]) * height + row
            if mean[place] > 0:
                mean[place] += part / factor
                added += part
        as_scalars(tile.row)[FACTOR * height + row] = factor / (1 + added)
