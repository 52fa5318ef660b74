"""Defaults that every estimator shares."""

from __future__ import annotations


def default_strength(strength: float | None, has_row_costs: bool, usual: float = 1.0) -> float:
    """Return `strength`, or the strength that is safe for this kind of costs if it is None.

    Scores trained at a strength above 0 hold the training costs. Costs per row can be replaced
    at prediction, where such scores would be read wrongly, so they default to 0. Fixed costs
    default to `usual`.
    """
    if strength is not None:
        return strength
    return 0.0 if has_row_costs else usual
