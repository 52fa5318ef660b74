"""scikit-learn estimators and scorers."""

from convfy.sklearn.classifier import ConvFYClassifier
from convfy.sklearn.scoring import task_scorer

__all__ = ["ConvFYClassifier", "task_scorer"]
