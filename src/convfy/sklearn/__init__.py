"""scikit-learn estimators and scorers."""

from convfy.sklearn.classifier import ConvFYClassifier
from convfy.sklearn.scoring import task_scorer
from convfy.sklearn.tuned import ConvFYClassifierCV

__all__ = ["ConvFYClassifier", "ConvFYClassifierCV", "task_scorer"]
