"""Cross-entropy's reading of a row of class weights, which the torch and JAX losses follow.

The loss of a row of weights is the weighted sum of the losses for each class. For probabilities
it differs from the core's soft-label loss by a constant, and is not 0 at its minimum.
"""

from convfy.arrays import cast, dot, dot_with_scores
from convfy.backends import Array, backend_of, namespace
from convfy.errors import refuse
from convfy.masks import is_masked


def read_class_weights(name: str, weights: Array) -> Array:
    """Refuse a negative weight, for which the loss has no minimum; or make it NaN."""
    is_negative = weights < 0
    refuse(is_negative, name, weights, "probabilities must not be negative")
    return namespace(weights).where(is_negative, float("nan"), weights)


def weighted_class_losses(
    scores: Array, conjugate: Array, entropies: Array, weights: Array
) -> Array:
    """Return the sum over classes of weight times loss.

    `conjugate` is that of the scores less their top, and `entropies` is `Problem.class_entropies`.
    """
    xp = namespace(scores)
    centred = scores - xp.max(backend_of(scores).detach(scores), axis=-1, keepdims=True)
    linear = dot(weights, cast(entropies, weights.dtype)) - dot_with_scores(centred, weights)
    return xp.sum(weights, axis=-1) * conjugate + linear


def smoothing_target(scores: Array) -> Array:
    """Return equal probabilities for the classes that are not masked."""
    xp = namespace(scores)
    present = cast(~is_masked(scores - xp.max(scores, axis=-1, keepdims=True)), scores.dtype)
    return present / xp.sum(present, axis=-1, keepdims=True)
