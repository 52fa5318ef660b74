"""scikit-learn estimators and scorers."""

from convfy._labels.cost_columns import CostColumns
from convfy.sklearn._classifier import ConvFYClassifier
from convfy.sklearn._decision import DecisionClassifier
from convfy.sklearn._scoring import task_scorer
from convfy.sklearn._tuned import ConvFYClassifierCV

__all__ = [
    "ConvFYClassifier",
    "ConvFYClassifierCV",
    "CostColumns",
    "DecisionClassifier",
    "task_scorer",
]
