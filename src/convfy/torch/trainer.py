"""An adapter for the Hugging Face Trainer."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convfy.entropies import Entropy
from convfy.tasks import Task
from convfy.torch.module import ConvFYLoss


def trainer_loss(
    task: Task | None = None,
    *,
    strength: float = 1.0,
    entropy: str | Entropy = "shannon",
    label_smoothing: float = 0.0,
    shift_labels: bool | None = None,
) -> Callable[..., Tensor]:
    """Return a function for `Trainer(compute_loss_func=...)`, right under gradient accumulation.

    The Trainer passes labels unshifted. With `shift_labels`, each position is scored against the
    next label; by default that happens when the model returns a `CausalLM...` output.
    """
    options: dict[str, Any] = {"label_smoothing": label_smoothing, "reduction": "sum", "dim": -1}
    criterion = ConvFYLoss(task, strength=strength, entropy=entropy, **options)
    return partial(_compute_loss, criterion, shift_labels)


def _compute_loss(
    criterion: ConvFYLoss,
    shift_labels: bool | None,
    outputs: Any,
    labels: Tensor,
    num_items_in_batch: Tensor | int | None = None,
) -> Tensor:
    scores = outputs["logits"] if isinstance(outputs, Mapping) else outputs[0]
    labels = labels.to(scores.device)
    if labels.shape == (*scores.shape[:-1], 1) and not labels.is_floating_point():
        labels = labels[..., 0]
    if shift_labels is None:
        if scores.ndim > 2 and not isinstance(outputs, Mapping):
            raise ValueError("shift_labels must be True or False for a model that returns a tuple")
        shift_labels = "CausalLM" in type(outputs).__name__
    if shift_labels:
        # Moving the labels spares a copy of the scores.
        labels = torch.cat(
            [labels[:, 1:], torch.full_like(labels[:, :1], criterion.ignore_index)], 1
        )
    if num_items_in_batch is None:
        num_items_in_batch = (labels != criterion.ignore_index).sum()
    # The Trainer counts label elements, of which a row can have several.
    per_row = labels.shape[-1] if labels.ndim == scores.ndim else 1
    count = torch.as_tensor(num_items_in_batch, device=scores.device)
    total: Tensor = criterion(scores, labels)
    return total * per_row / (count + (count == 0))
