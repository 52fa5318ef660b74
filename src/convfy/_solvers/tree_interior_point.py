"""The optimal mixture of a tree's classes, by a primal interior-point method with a log barrier.

    min over amounts with a fixed sum of  base(shifted scores) - barrier * sum(log(amounts))

A leaf's amount is its weight times twice the scale. Each step takes Newton's direction, with the
leaves' slacks as estimates of the multipliers, and then an exact line search. The barrier never
rises, and falls only as far as the last step got, so every step descends on a convex function. Any
number of leaves can join or leave the support in one step: most rows take 10 to 40 steps.
"""

from functools import partial
from typing import NamedTuple

from convfy._arrays import at_least, backend_of, fill_rows, namespace, row_max, row_sum
from convfy._arrays.roots import newton
from convfy._arrays.tree import Tree
from convfy._arrays.types import Array
from convfy._problem import Problem
from convfy._solvers import limits
from convfy._solvers.slots import rows_per_step, tolerances_for
from convfy._solvers.tree_newton_system import Response, slacks, solve_system

# The barrier aims at this share of the duality gap, and a step goes this share of the way to the
# boundary. Shares from 0.01 to 0.05, and from 0.99 to 0.999, take about as many steps.
_CENTRING, _TO_BOUNDARY = 0.02, 0.995
# The line search ends once a step of its own changes no shifted score by more than this.
_LINE_TOLERANCE = 1e-3
# With Shannon's entropy the hardest rows that were tried took under 100 steps. A sparse entropy
# has kinks, of which a step can pass only a few, and the strength adds one step for each unit.
_MAX_STEPS = 400


class _Iterate(NamedTuple):
    shifted: Array
    amounts: Array
    barrier: Array
    least_barrier: Array
    """The lowest that the next step may take."""
    result: Array
    """The amounts before the last step, with 0 for each leaf that was not among the best."""
    is_solved: Array
    """Whether `result` is within the tolerance."""
    gap: Array
    """The duality gap before the last step, in edges, for the error message."""
    steps: Array


def optimal_weights(problem: Problem, tree: Tree, scores: Array) -> Array:
    """Return each leaf's weight. A row that does not converge raises, or is NaN under JAX."""
    backend = backend_of(scores)
    xp, zeros = backend.xp, backend.xp.zeros_like(scores[:, :1])
    amounts = xp.zeros_like(scores) + 2 * problem.scale / tree.n_leaves
    shifted = scores + problem.scale * tree.distances(amounts / row_sum(amounts))
    start = _Iterate(
        shifted,
        amounts,
        barrier=zeros + xp.inf,
        least_barrier=zeros,
        result=amounts,
        is_solved=zeros[:, 0] > 0,
        gap=zeros[:, 0],
        steps=zeros[:, 0],
    )
    end = backend.iterate(
        partial(_step, problem, tree),
        start,
        lambda state: ~state.is_solved & (state.steps < _MAX_STEPS + problem.strength),
        rows_per_step(problem, 8, scores),
    )
    failed = ~end.is_solved
    if not backend.static_shapes and xp.any(failed):
        worst = float(xp.max(end.gap[failed])) / problem.spread
        raise limits.not_converged(int(xp.sum(failed)), worst, problem.strength)
    return fill_rows(failed, xp.nan, end.result / row_sum(end.result))


def _slack_tolerance(problem: Problem, steps: Array, total_curvature: Array) -> Array:
    """Return the most slack that a leaf of the solution may have."""
    xp, gap = namespace(steps), tolerances_for(problem, steps).gap
    # A sparse mean passes on the rounding of each of its scores in full.
    rounding = float(xp.finfo(steps.dtype).eps) * (1 + problem.strength) * total_curvature
    # The usual tolerance is in spreads. The first steps try for one in edges, which also resolves
    # small probabilities. A slack is half a difference of risks.
    usual = problem.spread * xp.where(rounding > gap, rounding, gap)
    return xp.where(steps < limits.PATIENCE, gap, usual) / 2


def _step(problem: Problem, tree: Tree, old: _Iterate) -> _Iterate:
    # The top scores are moved to 0, where floats resolve the smallest steps.
    xp, amounts, shifted = namespace(old.shifted), old.amounts, old.shifted - row_max(old.shifted)
    mean = problem.conjugate(shifted)[1]
    slack, curvature = slacks(tree, mean), problem.entropy.curvature(mean)
    tolerance = _slack_tolerance(problem, old.steps[:, None], row_sum(curvature))

    # Half of the tolerance goes to the slacks that are kept, and half to a bound on how far those
    # move when the other leaves lose their amounts.
    result = xp.where(slack <= tolerance / 2, amounts, 0.0)
    disturbance = row_sum(amounts - result) * problem.spread**2 * row_sum(curvature)

    # Half of a kept slack may be rounding. That must not hold the barrier up, move the leaves that
    # have almost no probability (hence the ridge), or stop a step that only light leaves need.
    noise = tolerance / 4
    barrier = _CENTRING * row_sum(amounts * at_least(slack - noise, 0.0)) / tree.n_leaves
    barrier = xp.maximum(xp.minimum(barrier, old.barrier), old.least_barrier)
    gradient = slack - barrier / amounts
    diagonal = (slack + barrier / amounts) / amounts + 0.4 * noise / (1 + problem.scale)
    zeros = xp.zeros_like(mean)
    leaves = Response(
        mass=zeros, gain=-gradient, by_fall=curvature, coupling=zeros, curvature=diagonal
    )
    change = solve_system(tree, leaves)[0]
    change = change - amounts * (row_sum(change) / row_sum(amounts))  # rounding moves their sum
    reach = _TO_BOUNDARY / at_least(row_max(-change / amounts), _TO_BOUNDARY)
    change = reach * change

    # Shifting the scores anew would round them by more than a late step moves them.
    move = -tree.shared_lengths(change)
    first_slope = row_sum(change * gradient - noise * xp.abs(change))
    length = _line_search(problem, shifted, mean, move, first_slope, barrier, change / amounts)
    return _Iterate(
        shifted + length * move,
        amounts + length * change,
        barrier=barrier,
        least_barrier=barrier * (1 - reach * length),
        result=result,
        is_solved=(disturbance <= tolerance / 2)[:, 0],
        gap=(2 * row_sum(amounts * slack) / row_sum(amounts))[:, 0],
        steps=old.steps + 1,
    )


def _line_search(
    problem: Problem,
    shifted: Array,
    mean: Array,
    move: Array,
    first_slope: Array,
    barrier: Array,
    growth: Array,
) -> Array:
    """Return the best share of a step that shifts by `move`, and grows amounts by `growth`."""

    def slope_and_curvature(length: Array) -> tuple[Array, Array]:
        moved = problem.conjugate(shifted + length * move)[1]
        rate = growth / (1 + length * growth)
        slope = first_slope + row_sum((moved - mean) * move + length * barrier * growth * rate)
        return slope, row_sum(move * problem.base_hvp(moved, move) + barrier * rate * rate)

    largest_move = at_least(row_max(namespace(move).abs(move)), 1.0)
    return newton(slope_and_curvature, _LINE_TOLERANCE / largest_move)
