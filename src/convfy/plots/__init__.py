"""Figures of the loss and of its results. They need Matplotlib: `pip install ".[plots]"`.

Each function returns a Matplotlib `Figure`, and leaves pyplot's state alone.
"""

from convfy.plots._regret import regret_bound
from convfy.plots._results import loss_against_strength, rejections_against_errors, reliability
from convfy.plots._shapes import binary_loss, decision_regions, entropies

__all__ = [
    "binary_loss",
    "decision_regions",
    "entropies",
    "loss_against_strength",
    "regret_bound",
    "rejections_against_errors",
    "reliability",
]
