"""Cost matrices whose mixtures hold hundreds of decisions, as tied costs give at scores near 0.

The active-set method would need the cube of that number in each step. Accelerated projected
gradient needs two products with the matrix, for all rows at once, and a few thousand steps.
"""

from convfy._core.problem import Problem
from convfy._solvers.active_set.solver import GeneralSolver

_FEWEST_SLOTS = 64


class LargeSupportSolver(GeneralSolver):
    """For NumPy arrays."""

    @staticmethod
    def serves(problem: Problem, outgrown_slots: int) -> bool:
        return False
