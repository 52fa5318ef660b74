"""The constants of the general solver, which its array code and its kernel share.

Risks and gaps are in units of the task's spread.
"""

from collections.abc import Callable
from typing import NamedTuple

from convfy.errors import ConvergenceError

ENTER_LATE_RATIO = 1e-6
"""A nearly dependent decision joins once the support's own gap is this share of its advantage."""

SUFFICIENT_DECREASE = 1e-4
SLOPE_REDUCTION = 0.5
"""The two constants of the strong Wolfe conditions."""

PATIENCE = 30
EXACT_SLOPE_REDUCTION = 1e-6
"""After this many steps the line search is nearly exact, which stops a zigzag across kinks."""

BLUR = 10.0
"""With a sparse mean the Hessian leaves out the classes at 0, though a step can bring them back.
So after `PATIENCE` steps, every other step widens it: the array code divides the scores by this,
and the CPU kernel counts each class that lies within this of the top score."""

GROWTH = 4.0
"""What a step that was too short is multiplied by."""

WIDEST_GAP = 1e-3
"""Past this the result would be no solution; a row that cannot reach it is reported."""

MAX_TRIALS = 60
"""The line search's limit, enough to bisect down to the last bit of a float64."""

MIN_CURVATURE = 1e-30
"""The floor for a subtree without probability."""


class Tolerances(NamedTuple):
    gap: float
    """The duality gap at which a row stops. It is also the ridge on the Hessian's diagonal."""
    noise: float
    """The difference between two risks that rounding alone can explain."""
    pivot: float
    """Above this pivot a decision is certainly outside the support's affine hull."""
    tie: float
    """Weights within this share of the heaviest count as equal to it."""


def tolerances(
    strength: float, epsilon: float, minimum: Callable[[float, float], float] = min
) -> Tolerances:
    """Return the tolerances for a float type with this machine epsilon.

    A strength that is an array comes with the `minimum` of its library.
    """
    # Shifted scores are as large as the strength, so rounding moves risks by a few times
    # epsilon * (1 + strength). Float64 can afford a wide margin over that; float32 cannot.
    margin, noise = (2048, 1 / 64) if epsilon < 1e-10 else (8, 1 / 2)
    gap = minimum(margin * epsilon * (1 + strength), WIDEST_GAP)
    # Inside the hull a pivot is about the ridge times the decision's squared coefficients, and
    # outside it can be as large as the strength. This lies halfway, in orders of magnitude.
    return Tolerances(gap, gap * noise, (gap * (1 + strength)) ** 0.5, minimum(1024 * gap, 1e-4))


def max_steps(slots: int) -> int:
    """Return the limit on Newton steps for a support of at most `slots` decisions."""
    return 400 + 40 * slots


def not_converged(rows: int, gap: float, strength: float) -> ConvergenceError:
    """Return the error for `rows` rows, the worst of which stopped at `gap`."""
    return ConvergenceError(
        f"the duality gap of {rows} row(s) did not close (it is up to {gap:.3g} of the spread) at "
        f"strength={strength:g}. Try a lower strength; for a task of your own, check that its "
        "best decision has the least risk."
    )
