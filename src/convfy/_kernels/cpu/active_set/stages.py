"""The stages of the active-set method, around a task's own `offer` and `fetch`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from convfy._core.problem import Problem
from convfy._kernels.cpu.active_set import slots as places
from convfy._kernels.cpu.active_set.prices import offers_for
from convfy._kernels.cpu.active_set.results import break_ties, decide, report_mixture
from convfy._kernels.cpu.active_set.solve import solve
from convfy._kernels.cpu.task_stages import Effort, TaskStages
from convfy._solvers.active_set import limits

# Shifted scores are as large as the strength, and past this float32 resolves too little of them.
_MOST_STRENGTH_IN_FLOAT32 = 100
# Float32 takes a curvature from here up: decisions that differ by a two-hundredth of the spread.
_LEAST_CURVATURE = 2.5e-5


def active_set_stages(
    problem: Problem,
    effort: Effort,
    *,
    n_decisions: int,
    offers: int,
    slots: int,
    code_length: int,
    task_settings: Sequence[float] | np.ndarray,
    task_spare: int,
    products_per_offer: int,
    **stages: Any,
) -> TaskStages:
    """Return the stages for a task that makes `offers` at a time, and usually needs `slots`."""
    size, strength = problem.size, problem.strength
    most = min(n_decisions, size + 1) + 1
    slots, offers = min(slots * effort.room, most), min(offers * effort.room, n_decisions)
    epsilon = float(np.finfo(effort.dtype).eps)
    gap, noise, pivot, tie = limits.tolerances(strength, epsilon)
    settings = np.zeros(places.TASK_SETTINGS)
    settings[[places.SLOTS, places.MAY_GROW, places.MOST_OFFERS]] = slots, slots < most, offers
    settings[[places.CODE_LENGTH, places.MOST_STEPS]] = code_length, limits.max_steps(most)
    settings[[places.GAP, places.NOISE, places.RIDGE, places.PIVOT]] = gap, noise, gap, pivot
    settings[[places.PRICE_NOISE, places.EPSILON, places.TIE]] = noise, epsilon, tie
    if effort.dtype == np.float32:
        # Risks in a slot are far more exact than the tolerances allow for, as they are differences.
        # A row that is slow to close, or nearly singular, is left to float64.
        settings[[places.NOISE, places.RIDGE]] = epsilon / 4, epsilon * strength + 1e-30
        settings[places.PIVOT] = _LEAST_CURVATURE * strength + 2e-30
        settings[places.MOST_STEPS] = limits.PATIENCE
        settings[places.ACCURACY] = 2 * gap / np.sqrt(strength or 1)
    return TaskStages(
        solve,
        decide,
        break_ties,
        settings=np.append(settings, task_settings),
        spare=places.spare_vectors(size, slots, offers, code_length) + task_spare,
        wide_from=math.inf,
        needs_float64=stages.pop("needs_float64", False) or strength > _MOST_STRENGTH_IN_FLOAT32,
        nanoseconds_per_score=8 + products_per_offer / size / 16,
        # A support that fills its slots takes that many offers, at about 32 products a nanosecond.
        slowest_nanoseconds=(8 + slots / offers) * (products_per_offer + size * slots**2 / 2) / 32,
        report_mixture=report_mixture,
        slots=slots,
        code_length=code_length,
        **stages,
    )


def listed_stages(problem: Problem, effort: Effort, n_decisions: int, **stages: Any) -> TaskStages:
    """Return the stages for a task that prices each of its decisions, for `offer_cheapest`."""
    offers = offers_for(n_decisions)
    return active_set_stages(
        problem,
        effort,
        n_decisions=n_decisions,
        offers=offers,
        slots=max(24, 6 * offers),
        code_length=1,
        products_per_offer=n_decisions * problem.size,
        **stages,
    )
