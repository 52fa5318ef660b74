"""Tasks: the discrete losses that a model can be trained for."""

from convfy.tasks.base import NO_DECISION, Task
from convfy.tasks.cost_matrix import CostMatrix
from convfy.tasks.reject import Reject
from convfy.tasks.single_label import SingleLabelTask
from convfy.tasks.zero_one import ZeroOne

__all__ = ["NO_DECISION", "CostMatrix", "Reject", "SingleLabelTask", "Task", "ZeroOne"]
