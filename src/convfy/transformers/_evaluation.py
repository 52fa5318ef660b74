"""The task's loss as a metric of the Trainer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convfy.tasks import LabelSetTask, Task
from convfy.torch._model_code import LAYER_NAME, is_known_to_shift, unwrapped
from convfy.transformers._attaching import IGNORED
from convfy.transformers._heads import Head, check_names, head_of


def compute_metrics(
    model: torch.nn.Module, task: Task | None = None, *, shift_labels: bool | None = None
) -> Callable[[Any], dict[str, float]]:
    """Return a function for `Trainer(compute_metrics=...)`, which skips the label -100.

    It gives `task_loss`, the mean loss of the Bayes decisions for the model's logits, and for
    `Reject` also `coverage`, the share of places that are answered.

    Args:
        model: the model that is evaluated. One without the layer gives the baseline to beat.
        task: the discrete loss; by default the attached one.
        shift_labels: whether each place predicts the next label. It is needed only for a language
            model whose code does not tell.
    """
    model = unwrapped(model)
    head = head_of(model)
    if task is None and not hasattr(model, LAYER_NAME):
        raise ValueError(f"this {type(model).__name__} has no layer, so the task must be given")
    if task is not None and not (isinstance(task, Task) and task._has_logits):
        raise TypeError(f"task must have one class in each place, or be Hamming, got {task!r:.200}")
    if task is not None and head.has_label_list:
        check_names(model, task)
    if shift_labels is None and head.may_be_causal and not model.config.is_encoder_decoder:
        if not is_known_to_shift(model):
            raise ValueError(f"shift_labels must be True or False for {type(model).__name__}")
        shift_labels = True
    return partial(_metrics, task or getattr(model, LAYER_NAME).task, head, bool(shift_labels))


def _metrics(task: Task, head: Head, shifts: bool, evaluation: Any) -> dict[str, float]:
    logits, labels = (_first(head, it) for it in (evaluation.predictions, evaluation.label_ids))
    if head.dim == 1:
        logits = torch.nn.functional.interpolate(logits, labels.shape[-2:], mode="bilinear")
        logits, labels = logits.movedim(1, -1), labels.masked_fill(labels == 255, IGNORED)
    if shifts:
        logits, labels = logits[:, -labels.shape[1] : -1], labels[:, 1:]
    if isinstance(task, LabelSetTask):
        present, decisions = labels != IGNORED, task.decide(logits.double().sigmoid())
        total = task.loss(decisions * present, labels * present).sum() * labels.shape[-1]
        return {"task_loss": float(total / present.sum())}
    size, labels = logits.shape[-1], labels.reshape(logits.shape[:-1])
    # An answer past the end of a truncated text does not count in the model's loss either.
    present = (labels != IGNORED) & ((labels < size) | (len(head.outputs) == 1))
    decisions = task.decide(logits[present].double().softmax(-1))
    metrics = {"task_loss": float(task.loss(decisions, labels[present], size).mean())}
    if task._extra_decisions():
        metrics["coverage"] = float((decisions != size).double().mean())
    return metrics


def _first(head: Head, arrays: Any) -> Tensor:
    """Join the head's own arrays. The Trainer lists any other outputs after them."""
    own = arrays[: len(head.outputs)] if isinstance(arrays, tuple | list) else [arrays]
    return torch.cat([torch.as_tensor(it) for it in own])
