"""Tasks: the discrete losses that a model can be trained for."""

from convfy._serialization import register
from convfy.tasks._base import NO_DECISION, Task
from convfy.tasks._defer import Defer
from convfy.tasks._f_beta import FBeta
from convfy.tasks._hamming import Hamming
from convfy.tasks._hierarchy import Hierarchy
from convfy.tasks._label_sets import LabelSetTask
from convfy.tasks._ndcg import NDCG
from convfy.tasks._ordinal import Ordinal
from convfy.tasks._precision import PrecisionAtK
from convfy.tasks._reject import Reject
from convfy.tasks._single_label import CostMatrix, SingleLabelTask
from convfy.tasks._top_k import TopK
from convfy.tasks._zero_one import ZeroOne

__all__ = [
    "NDCG",
    "NO_DECISION",
    "CostMatrix",
    "Defer",
    "FBeta",
    "Hamming",
    "Hierarchy",
    "LabelSetTask",
    "Ordinal",
    "PrecisionAtK",
    "Reject",
    "SingleLabelTask",
    "Task",
    "TopK",
    "ZeroOne",
    "register",
]
