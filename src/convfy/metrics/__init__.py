"""Measures of the whole confusion matrix, and the tasks whose Bayes decisions are best for them."""

from convfy.metrics._base import Metric
from convfy.metrics._budgets import Coverage, SelectiveError
from convfy.metrics._classic import BalancedAccuracy, MacroF1, Matthews, QuadraticKappa

__all__ = [
    "BalancedAccuracy",
    "Coverage",
    "MacroF1",
    "Matthews",
    "Metric",
    "QuadraticKappa",
    "SelectiveError",
]
