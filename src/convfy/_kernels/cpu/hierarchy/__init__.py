"""A hierarchy on the CPU, with a row in each lane. `_solvers.hierarchy` has the formulas."""

import math

import numpy as np

from convfy._core.problem import Problem
from convfy._kernels.cpu.hierarchy import nodes, results
from convfy._kernels.cpu.hierarchy.back_off import solve_with_back_off
from convfy._kernels.cpu.hierarchy.newton import solve
from convfy._kernels.cpu.task_stages import Effort, TaskStages
from convfy._solvers.active_set import limits
from convfy.entropies import Shannon
from convfy.tasks import Hierarchy

# Past the first, float32 cannot close the gap. Past the second, back-off's odds would overflow.
_MOST_STRENGTH_IN_FLOAT32, _MOST_STRENGTH = 16, 300
# In edges. It must stay under the lead that breaking a tie gives.
_GAP_IN_FLOAT32 = 4e-6


def stages_for(problem: Problem, effort: Effort) -> TaskStages | None:
    task = problem.task
    assert isinstance(task, Hierarchy)
    if problem.entropy != Shannon() or (task.back_off and problem.strength > _MOST_STRENGTH):
        return None
    tree, decisions = task.options
    tolerances = limits.tolerances(problem.strength, np.finfo(effort.dtype).eps)
    is_narrow = effort.dtype == np.float32
    head = np.zeros(nodes.HEAD)
    head[[nodes.N_NODES, nodes.N_TIPS, nodes.SCALE]] = len(tree.lengths), tree.n_tips, problem.scale
    head[nodes.GAP] = _GAP_IN_FLOAT32 if is_narrow else tolerances.gap
    head[nodes.TIE] = tolerances.tie
    # The rows that need more go to float64, and then to the interior-point method.
    head[nodes.MOST_STEPS] = limits.PATIENCE * (1 if is_narrow else 4)
    by_node = np.column_stack(
        [
            1 + tree.child_counts.cumsum() - tree.child_counts,
            tree.child_counts,
            np.where(tree.tip_numbers < task.size, tree.tip_numbers, -1),
            tree.lengths,
            tree.detours / 2,
            np.exp(problem.scale * tree.lengths * task.back_off),
        ]
    )
    by_tip = np.column_stack(
        [np.argsort(tree.tip_numbers)[-tree.n_tips :], decisions, task.anchors]
    )
    return TaskStages(
        solve_with_back_off if task.back_off else solve,
        results.decide,
        results.break_ties,
        settings=np.concatenate([head, by_node.ravel(), by_tip.ravel()]),
        spare=nodes.VECTORS * len(tree.lengths),
        wide_from=math.inf,
        needs_float64=problem.strength > _MOST_STRENGTH_IN_FLOAT32,
        nanoseconds_per_score=4 if task.back_off else 12,
    )
