"""Precision at k on the CPU: the problem and the solve of `top_k`, with label sets."""

import math

from convfy._kernels.cpu import top_k
from convfy._kernels.cpu.label_step import count_ones
from convfy._kernels.cpu.program import Effort, TaskStages
from convfy._kernels.cpu.runtime.compiling import inlined
from convfy._kernels.cpu.runtime.simd import fma, full, minimum, where
from convfy._kernels.cpu.tile import Tile
from convfy._kernels.cpu.top_k import set_shares, start_taking, take_best
from convfy._problem import Problem
from convfy.tasks import PrecisionAtK


def stages_for(problem: Problem[PrecisionAtK], effort: Effort) -> TaskStages:
    return top_k.stages_for(problem, effort)._replace(
        decide=decide,
        break_ties=break_ties,
        settings=(problem.task.k, 0),
        encode=encode,
        label_width=problem.size,
        decision_shape=(problem.size,),
    )


def encode(tile: Tile) -> None:
    ones = count_ones(tile, tile.labels, tile.length)
    hits = minimum(ones, tile.settings[0])
    tile.row.constant = tile.plan.entropy_of_one * ones + tile.plan.strength * hits


@inlined
def _take_the_chosen(tile: Tile) -> None:
    start_taking(tile)
    for _ in range(int(tile.settings[0])):
        take_best(tile)


def decide(tile: Tile) -> None:
    _take_the_chosen(tile)
    for index in range(tile.length):
        tile.mean[index] = where(tile.labels[index] == -math.inf, 1.0, 0.0)
    tile.row.factor = full(tile.row, 1.0)


def break_ties(tile: Tile) -> None:
    shares, nudge = tile.scratch, tile.plan.nudge
    set_shares(tile, shares)
    _take_the_chosen(tile)
    for index in range(tile.length):
        priority = shares[index] + where(tile.labels[index] == -math.inf, 1.0, 0.0)
        tile.mean[index] = fma(tile.mean[index], nudge * (0.5 * priority - 1.0), tile.mean[index])
