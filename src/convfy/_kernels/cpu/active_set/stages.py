"""The stages of the active-set method, around a task's own `oracle` and `load_column`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from convfy._kernels.cpu.active_set.results import break_ties, decide, report_mixture
from convfy._kernels.cpu.active_set.slots import ActiveSetSettings, Slots, scratch_vectors
from convfy._kernels.cpu.active_set.solve import solve
from convfy._kernels.cpu.program import Effort, TaskStages
from convfy._kernels.cpu.runtime.compiling import inlined
from convfy._kernels.cpu.runtime.memory import advance, as_scalars
from convfy._kernels.cpu.runtime.simd import any_lane, full, lanes, minimum, where
from convfy._kernels.cpu.runtime.types import Vectors
from convfy._kernels.cpu.tile import Tile
from convfy._problem import Problem
from convfy._solvers import limits

# Shifted scores are as large as the strength, and past this float32 resolves too little of them.
_MAX_STRENGTH_IN_FLOAT32 = 100
# Float32 takes a curvature from here up: decisions that differ by a two-hundredth of the spread.
_MIN_CURVATURE = 2.5e-5


def active_set_stages(
    problem: Problem,
    effort: Effort,
    *,
    n_decisions: int,
    candidates: int,
    slots: int,
    code_length: int,
    products_per_call: int,
    task_settings: Sequence[float] | np.ndarray = (),
    task_scratch: int = 0,
    **stages: Any,
) -> TaskStages:
    """Return the stages for a task with `candidates` in a step, which usually needs `slots`."""
    size, strength = problem.size, problem.strength
    most = min(n_decisions, size + 1) + 1
    slots, candidates = min(slots * effort.room, most), min(candidates * effort.room, n_decisions)
    epsilon = float(np.finfo(effort.dtype).eps)
    gap, noise, pivot, tie = limits.tolerances(strength, epsilon)
    settings = ActiveSetSettings(
        slots, slots < most, candidates, n_decisions, code_length, limits.max_steps(most),
        gap, noise, gap, pivot, noise, epsilon, tie,
    )  # fmt: skip
    if effort.dtype == np.float32:
        # Risks in a slot are far more exact than the tolerances allow for, as they are differences.
        # A row that is slow to close, or nearly singular, is left to float64.
        settings = settings._replace(
            noise=epsilon / 4,
            ridge=epsilon * strength + 1e-30,
            pivot=_MIN_CURVATURE * strength + 2e-30,
            max_steps=limits.PATIENCE,
            accuracy=2 * gap / math.sqrt(strength or 1),
        )
    # A support that fills its slots takes that many calls, at about 32 products a nanosecond.
    slowest = (8 + slots / candidates) * (products_per_call + size * slots**2 / 2) / 32
    return TaskStages(
        solve,
        decide,
        break_ties,
        settings=np.append(np.array(settings, float), task_settings),
        scratch=scratch_vectors(size, slots, candidates, code_length) + task_scratch,
        wide_from=math.inf,
        needs_float64=stages.pop("needs_float64", False) or strength > _MAX_STRENGTH_IN_FLOAT32,
        nanoseconds_per_score=8 + products_per_call / size / 16,
        slowest_nanoseconds=slowest,
        report_mixture=report_mixture,
        mixture_width=slots * (1 + code_length),
        read_mixture=partial(_read_mixture, code_length, stages["decisions_for"]),
        slots=slots,
        **stages,
    )


def _read_mixture(
    code_length: int, decisions_for: Any, result: np.ndarray, dtype: np.dtype
) -> list[np.ndarray]:
    """Return the decisions and the weights, without the slots that no row uses."""
    slots = result.shape[1] // (1 + code_length)
    used = int(np.flatnonzero(result[:, :slots].any(axis=0))[-1]) + 1
    codes = result[:, slots:].reshape(len(result), slots, code_length)[:, :used]
    return [decisions_for(codes.astype(np.int64)), result[:, :used]]


def listed_stages(problem: Problem, effort: Effort, n_decisions: int, **stages: Any) -> TaskStages:
    """Return the stages for a task that prices each of its decisions, for `propose_cheapest`."""
    candidates = candidates_for(n_decisions)
    return active_set_stages(
        problem,
        effort,
        n_decisions=n_decisions,
        candidates=candidates,
        # Mixtures of random costs have up to about 10 sqrt(strength) decisions.
        slots=max(24, 6 * candidates, min(round(12 * problem.strength**0.5), 128)),
        code_length=1,
        products_per_call=n_decisions * problem.size,
        **stages,
    )


def candidates_for(n_decisions: int) -> int:
    """Return how many candidates to take at once. More save steps, but each step takes longer."""
    return min(max(2, round(n_decisions**0.5 / 1.6)), 32)


@inlined
def propose_cheapest(tile: Tile, work: Slots, n_used: int, prices: Vectors, count: int) -> None:
    """Propose the decisions whose risk, in `prices`, is not clearly above the support's lowest."""
    width, zero = lanes(prices), full(prices, 0.0)
    ceiling, own = zero + math.inf, as_scalars(work.line)
    for slot in range(n_used):
        codes = as_scalars(advance(work.codes, slot))
        weights = as_scalars(advance(work.weights, slot))
        for row in range(width):
            place = int(codes[row]) * width + row
            own[row] = price = as_scalars(prices)[place]
            as_scalars(prices)[place] = math.inf if weights[row] > 0 else price
        ceiling = where(work.weights[slot] > 0.0, minimum(work.line[0], ceiling), ceiling)
    ceiling, n_candidates = ceiling + work.settings.price_noise, zero
    best = zero - 1.0
    for candidate in range(int(work.settings.max_candidates)):
        taken, best, least, index = best, zero, zero + math.inf, zero
        for decision in range(count):
            prices[decision] = price = where(taken == index, math.inf, prices[decision])
            best = where(price < least, index, best)
            least = minimum(price, least)
            index = index + 1.0
        if not any_lane(least < ceiling):
            break
        work.candidates[candidate], n_candidates = (
            best,
            where(least < ceiling, n_candidates + 1.0, n_candidates),
        )
    tile.row.n_candidates = n_candidates
