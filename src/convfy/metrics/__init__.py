"""Measures of the whole confusion matrix, and the rule that decides for a task or a measure."""

from convfy.metrics._base import Metric
from convfy.metrics._budgets import Coverage, SelectiveError
from convfy.metrics._classic import (
    BalancedAccuracy,
    MacroF1,
    Matthews,
    MeanIoU,
    MicroF1,
    QuadraticKappa,
)
from convfy.metrics._flags import Capacity, PrecisionAtRecall, RecallAtPrecision
from convfy.metrics._rule import DecisionRule

__all__ = [
    "BalancedAccuracy",
    "Capacity",
    "Coverage",
    "DecisionRule",
    "MacroF1",
    "Matthews",
    "MeanIoU",
    "Metric",
    "MicroF1",
    "PrecisionAtRecall",
    "QuadraticKappa",
    "RecallAtPrecision",
    "SelectiveError",
]
