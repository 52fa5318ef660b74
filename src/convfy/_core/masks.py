"""Which scores stand for a class or an item that does not exist."""

from convfy._core.backends import Array

MASKED_BELOW = -9000.0
"""People mask with -inf, a type's lowest number, -1e9 or -1e4, and often add that to a score.
Most losses treat all of them alike unasked, since the probability is 0. Those that count the
entries of a row, as NDCG and label smoothing do, need this line between a mask and a low score."""


def is_masked(scores: Array) -> Array:
    """Tell which scores are masks. NaN is not."""
    return scores < MASKED_BELOW
