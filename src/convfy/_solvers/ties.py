"""Moving a mean off the boundary between decisions, to the side of the heaviest one.

Every decision of a mixture is a Bayes decision for its mean, so the mean alone does not tell which
one `predict` takes. `predict_proba` therefore moves it until the heaviest decision's risk is below
each rival's, by a margin in proportion to `margin_share`. That share grows with the difference of
their weights, so rows that have the same mean also keep the order of their scores.
"""

from convfy._arrays import at_least, at_most, dot, namespace, row_sum
from convfy._arrays.types import Array, SameArray
from convfy.domains import Domain
from convfy.entropies import Shannon


def nudge_for(scores: SameArray) -> float:
    """Return the most that a probability may move: just under 1e-8, or 1e-5 in float32."""
    return 8e-9 if scores.dtype.itemsize == 8 else 8e-6


def margin_share(heaviest: Array, rival: Array | float) -> Array:
    """Return a share from 1/2 to 1. Even equal weights get a margin that rounding keeps."""
    return (1 + heaviest - rival) / 2


def tilt(mean: Array, priority: Array, nudge: float) -> Array:
    """Scale probabilities by 1 + nudge * priority, for priorities from 0 to 2, and normalise."""
    return mean + nudge * mean * (priority - row_sum(mean * priority))


def least_divergence_direction(domain: Domain, mean: Array, edge: Array) -> Array:
    """Return the change of the mean that raises <mean, edge> at the least divergence.

    This is S @ edge, with S the Hessian for Shannon's entropy, so a probability of 0 stays 0. No
    probability moves by more than half of the change's length, sqrt(edge @ S @ edge).
    """
    return domain.hvp(Shannon(), mean, edge)


def moved(mean: Array, change: Array) -> Array:
    """Add `change`, without taking a tiny probability out of the domain."""
    xp = namespace(mean)
    return mean + xp.minimum(xp.maximum(change, -mean / 2), at_least(1 - mean, 0.0) / 2)


def move_past_boundary(
    domain: Domain, mean: Array, edge: Array, lead: Array, share: Array, nudge: float
) -> Array:
    """Move each mean until one rival is clearly behind. A mean that is clear already stays.

    Args:
        domain: that of the means.
        mean: (rows, size).
        edge: the rival's loss encoding less the chosen decision's, as (rows, size).
        lead: the rival's risk less the chosen decision's, in the unit of `edge`, as (rows,).
        share: how far to go past the boundary, as a share of `nudge`.
        nudge: the most that a probability may move.
    """
    xp, direction = namespace(mean), least_divergence_direction(domain, mean, edge)
    length = xp.sqrt(at_least(dot(direction, edge), 0.0))
    length = xp.where(length > 0, length, xp.inf)
    distance = at_most(at_least(nudge * share - lead / length, 0.0), 2 * nudge)
    return moved(mean, (distance / length)[:, None] * direction)
