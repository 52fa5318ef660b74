"""A hierarchy's stages, and those that read its decision from the solved weights."""

import math

import numpy as np

from convfy._kernels.cpu.hierarchy import interior_point, newton
from convfy._kernels.cpu.hierarchy.back_off import solve_with_back_off
from convfy._kernels.cpu.hierarchy.nodes import (
    ANCHORS,
    VECTORS,
    TreeSettings,
    as_settings,
    leaf_at,
    state_of,
)
from convfy._kernels.cpu.program import Effort, TaskStages
from convfy._kernels.cpu.runtime.compiling import inlined
from convfy._kernels.cpu.runtime.memory import as_scalars
from convfy._kernels.cpu.runtime.simd import (
    full,
    lane,
    lane_numbers,
    lanes,
    maximum,
    minimum,
    where,
)
from convfy._kernels.cpu.runtime.types import Vector
from convfy._kernels.cpu.ties import margin_share
from convfy._kernels.cpu.tile import Tile, set_result
from convfy._problem import Problem
from convfy._solvers import limits
from convfy.entropies import Shannon
from convfy.tasks import Hierarchy

# Past the first, float32 cannot close the gap. Past the second, back-off's odds would overflow.
_MAX_STRENGTH_IN_FLOAT32, _MAX_STRENGTH = 16, 300
# In edges. It must stay under the lead that breaking a tie gives.
_GAP_IN_FLOAT32 = 4e-6
# On a tree of uneven depth, damped Newton steps leave most rows open past this.
_MAX_SCALE_FOR_NEWTON = 2


def stages_for(problem: Problem[Hierarchy], effort: Effort) -> TaskStages | None:
    task = problem.task
    if problem.entropy != Shannon() or (task.back_off and problem.strength > _MAX_STRENGTH):
        return None
    tree, decisions = task._decision_tree
    tolerances = limits.tolerances(problem.strength, np.finfo(effort.dtype).eps)
    is_narrow = effort.dtype == np.float32
    gap = _GAP_IN_FLOAT32 if is_narrow else tolerances.gap
    least_amount = gap / (2 * problem.spread**2 * tree.n_leaves)
    is_uneven = not task.back_off and bool(tree.detours.any())
    zigzags = is_uneven and problem.scale > _MAX_SCALE_FOR_NEWTON
    solve = interior_point.solve if effort.is_retry or zigzags else newton.solve
    head = TreeSettings(
        len(tree.lengths),
        tree.n_leaves,
        problem.scale,
        gap,
        tolerances.tie,
        problem.spread,
        least_amount,
    )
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
        needs_float64=problem.strength > _MAX_STRENGTH_IN_FLOAT32 or zigzags,
        nanoseconds_per_score=4 if task.back_off else 12,
        report_mixture=report_weights,
        mixture_width=tree.n_leaves,
        read_mixture=lambda weights, dtype: [weights],
    )


@inlined
def _heaviest(tile: Tile) -> tuple[Vector, Vector]:
    """Return the first leaf that ties with the heaviest, and its `margin_share`."""
    top = second = leaf = full(tile.row, 0.0)
    for index in range(int(as_settings(tile.settings).n_leaves)):
        amount = state_of(tile, int(leaf_at(tile, index).node)).amount
        top, second = maximum(amount, top), maximum(minimum(amount, top), second)
    least, whole = top * (1 - as_settings(tile.settings).tie), 2 * as_settings(tile.settings).scale
    for index in range(int(as_settings(tile.settings).n_leaves) - 1, -1, -1):
        amount = state_of(tile, int(leaf_at(tile, index).node)).amount
        leaf = where(amount >= least, index, leaf)
    return leaf, margin_share(top / whole, second / whole)


def decide(tile: Tile) -> None:
    leaf = _heaviest(tile)[0]
    for row in range(lanes(tile.row)):
        as_scalars(tile.mean)[row] = leaf_at(tile, int(lane(leaf, row))).decision
    tile.row.factor = full(leaf, 1.0)


def report_weights(tile: Tile) -> None:
    settings = as_settings(tile.settings)
    for index in range(int(settings.n_leaves)):
        amount = state_of(tile, int(leaf_at(tile, index).node)).amount
        set_result(tile, index, amount / (2 * settings.scale))


def break_ties(tile: Tile) -> None:
    leaf, share = _heaviest(tile)
    mean, height = as_scalars(tile.mean), lanes(tile.row)
    for row in range(height):
        own = leaf_at(tile, int(lane(leaf, row)))
        part = tile.plan.nudge * lane(share, row) / 3
        factor, added = lane(tile.row.factor, row), 0.0
        for anchor in range(ANCHORS, ANCHORS + 3):
            place = int(own[anchor]) * height + row
            if mean[place] > 0:
                mean[place] += part / factor
                added += part
        tile.row.factor = where(
            lane_numbers(tile.row) == row, factor / (1 + added), tile.row.factor
        )
