"""The F-measure on the CPU, by the active-set method, for Shannon's entropy.

    min over mixtures of label sets of  base(scores - strength * E[F-measure's encoding])

The oracle is the general F-measure maximiser of Dembczynski et al. A code is a row of 0 and 1.
"""

import math

from convfy._kernels.cpu.active_set.slots import TASK_SETTINGS, slots_of
from convfy._kernels.cpu.active_set.stages import active_set_stages
from convfy._kernels.cpu.label_step import count_ones
from convfy._kernels.cpu.program import Effort, TaskStages
from convfy._kernels.cpu.runtime.compiling import inlined
from convfy._kernels.cpu.runtime.memory import advance
from convfy._kernels.cpu.runtime.simd import fma, full, maximum, minimum, where
from convfy._kernels.cpu.runtime.types import Vector, Vectors
from convfy._kernels.cpu.tile import BAD_LABEL, Tile
from convfy._problem import Problem
from convfy.domains import Product
from convfy.entropies import Shannon
from convfy.tasks import FBeta

_BETA_SQUARED, _ZERO_DIVISION = TASK_SETTINGS, TASK_SETTINGS + 1


def stages_for(problem: Problem[FBeta], effort: Effort) -> TaskStages | None:
    task, domain = problem.task, problem.domain
    assert isinstance(domain, Product)
    if problem.entropy != Shannon():
        return None
    return active_set_stages(
        problem,
        effort,
        n_decisions=2**domain.count,
        candidates=1,
        slots=32,  # a fitted model needs under 10
        code_length=domain.count,
        task_settings=[task.beta**2, task.zero_division],
        task_scratch=2 * domain.count + domain.width,
        products_per_call=domain.count * (problem.size + domain.count**2),
        # Sets that tie are common, and float32 would leave most rows to float64 anyway.
        needs_float64=True,
        oracle=oracle,
        load_column=load_column,
        encode=encode,
        label_width=domain.count,
        decision_shape=(domain.count,),
        decisions_for=lambda codes: codes,
    )


@inlined
def _set_credits(tile: Tile, credits: Vectors, chosen: Vector) -> None:
    """Write `FBeta._credit` for each size of the true set."""
    weight = tile.settings[_BETA_SQUARED]
    credits[0] = full(chosen, 0.0)
    for count in range(1, tile.plan.width):
        credits[count] = (1 + weight) / (weight * count + chosen)


@inlined
def _set_gains(tile: Tile, gains: Vectors, credits: Vectors, chosen: Vector) -> None:
    """Write what each label adds to the expected F-measure of a set of `chosen` labels."""
    width = tile.plan.width
    _set_credits(tile, credits, chosen)
    for label in range(tile.plan.simplices):
        gain = full(chosen, 0.0)
        for count in range(1, width):
            gain = fma(tile.mean[label * width + count], credits[count], gain)
        gains[label] = gain


def oracle(tile: Tile, n_used: int) -> None:
    """Propose the best set, as `FBeta.best_decision` finds it."""
    work, n_labels, zero = slots_of(tile), tile.plan.simplices, full(tile.mean, 0.0)
    gains, top, credits = work.task, advance(work.task, n_labels), advance(work.task, 2 * n_labels)
    most, best = tile.settings[_ZERO_DIVISION] * tile.mean[tile.size - 1], zero
    for chosen in range(1, n_labels + 1):
        _set_gains(tile, gains, credits, zero + chosen)
        for place in range(chosen):
            top[place] = zero - math.inf
        for label in range(n_labels):
            gain = gains[label]
            for place in range(min(chosen, label + 1)):
                top[place], gain = maximum(gain, top[place]), minimum(gain, top[place])
        total = zero
        for place in range(chosen):
            total += top[place]
        best, most = where(total > most, chosen, best), maximum(total, most)
    _set_gains(tile, gains, credits, best)
    for label in range(n_labels):
        rank = zero
        for other in range(n_labels):
            is_ahead = (
                gains[other] >= gains[label] if other < label else gains[other] > gains[label]
            )
            rank = where(is_ahead, rank + 1.0, rank)
        work.candidates[label] = where(rank < best, 1.0, 0.0)
    tile.row.n_candidates = zero + 1.0


def load_column(tile: Tile, code: Vectors, column: Vectors, among: Vector) -> None:
    work, width, last, chosen = slots_of(tile), tile.plan.width, tile.size - 1, full(code, 0.0)
    for label in range(tile.plan.simplices):
        chosen += code[label]
    credits, takes = work.task, among > 0.0
    _set_credits(tile, credits, chosen)
    for label in range(tile.plan.simplices):
        for j in range(label * width, (label + 1) * width):
            encoding = -code[label] * credits[j - label * width]
            column[j] = where(takes, encoding - work.first[j], column[j])
    empty = where(chosen == 0.0, -tile.settings[_ZERO_DIVISION], 0.0)
    column[last] = where(takes, empty - work.first[last], column[last])


def encode(tile: Tile) -> None:
    row, labels, width = tile.row, tile.scratch, tile.plan.width
    for label in range(tile.plan.simplices):
        labels[label] = tile.labels[label]
    ones = count_ones(tile, labels, tile.plan.simplices)
    row.status = where(ones < width, row.status, BAD_LABEL)
    for label in range(tile.plan.simplices):
        for count in range(width):
            tile.labels[label * width + count] = where(labels[label] * ones == count, 1.0, 0.0)
    tile.labels[tile.size - 1] = where(ones == 0.0, 1.0, 0.0)
    row.constant = tile.plan.strength * where(ones == 0.0, tile.settings[_ZERO_DIVISION], 1.0)
