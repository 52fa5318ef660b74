"""Top-k on the CPU."""

from convfy._core.problem import Problem
from convfy._kernels.cpu.choosing import set_shares, solve, start_taking, take_best
from convfy._kernels.cpu.runtime.simd import full
from convfy._kernels.cpu.task_stages import Effort, TaskStages
from convfy._kernels.cpu.ties import tilt
from convfy._kernels.cpu.tile import Tile, add_to_entry, set_result
from convfy.tasks import TopK


def stages_for(problem: Problem, effort: Effort) -> TaskStages:
    assert isinstance(problem.task, TopK)
    return TaskStages(
        solve,
        decide,
        break_ties,
        settings=(problem.task.k, problem.strength),
        decision_shape=problem.task.decision_shape,
        decides_by_scores=True,
        nanoseconds_per_score=2,
        slowest_nanoseconds=problem.size * problem.task.k,
    )


def decide(tile: Tile) -> None:
    start_taking(tile)
    for place in range(int(tile.settings[0])):
        set_result(tile, place, take_best(tile))


def break_ties(tile: Tile) -> None:
    k, favour = tile.settings[0], tile.spare
    set_shares(tile, favour)
    start_taking(tile)
    for place in range(int(k)):
        add_to_entry(tile, favour, take_best(tile), full(favour, 1 - place / k))
    tilt(tile, favour, tile.length, tile.plan.nudge)
