"""Translating between a user's targets and a task's labels, for all estimators."""

from typing import Any

from convfy._labels.classes import bind_classes
from convfy._labels.coding import Coding, bind_rows
from convfy.tasks import SingleLabelTask, Task, ZeroOne

__all__ = ["Coding", "bind"]


def bind(
    task: Task | None, y: Any, reject_label: Any = None, n_decisions: int | None = None
) -> Coding:
    """Match `task` with the targets `y`. `n_decisions` is the width of any costs per row."""
    task = ZeroOne() if task is None else task
    if not isinstance(task, Task):
        raise TypeError(f"task must be a Task, such as tasks.CostMatrix(costs), got {task!r:.200}")
    if isinstance(task, SingleLabelTask):
        return bind_classes(task, y, reject_label, n_decisions)
    return bind_rows(task, y)
