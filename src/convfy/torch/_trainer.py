"""An adapter for the Hugging Face Trainer."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from convfy._problem import ScoreScale
from convfy.entropies import Entropy
from convfy.tasks import SingleLabelTask, Task
from convfy.torch._modules import ConvFYLoss

_NEVER_SHIFTED = "TokenClassifierOutput", "MaskedLMOutput"
_MARK = "is_from_convfy_layer"
_SUM_TOLERANCE = 0.02  # for probabilities that were stored with two digits, or in bfloat16


def trainer_loss(
    task: Task | None = None,
    *,
    strength: float = 1.0,
    entropy: str | Entropy = "shannon",
    score_scale: ScoreScale = 1.0,
    label_smoothing: float = 0.0,
    shift_labels: bool | None = None,
) -> Callable[..., Tensor]:
    """Return a function for `Trainer(compute_loss_func=...)`, right under gradient accumulation.

    It replaces the model's loss, and sees only the outputs and the labels. Where those do not show
    what the model's loss is, it refuses or asks for an argument. `convfy.transformers.attach`
    serves such models too, and also makes their logits right.

    A language model needs `shift_labels`: True if each position predicts the next label, as in
    GPT-2 or Llama. It is False for an encoder with a decoder, whose batch must then have
    `decoder_input_ids`. The other arguments are those of `ConvFYLoss`.
    """
    options: dict[str, Any] = {"label_smoothing": label_smoothing, "reduction": "sum", "dim": -1}
    criterion = ConvFYLoss(
        task, strength=strength, entropy=entropy, score_scale=score_scale, **options
    )
    return partial(_compute_loss, criterion, shift_labels, has_default_task=task is None)


def mark_as_logits(logits: Tensor) -> None:
    """Let `trainer_loss` know that an attached model's layer has been applied."""
    setattr(logits, _MARK, True)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(
        f"trainer_loss cannot tell the model's loss: {reason}. Or drop compute_loss_func, and call "
        "convfy.transformers.attach(model, task)"
    )


def _compute_loss(
    criterion: ConvFYLoss,
    shift_labels: bool | None,
    outputs: Any,
    labels: Tensor | None,
    num_items_in_batch: Tensor | int | None = None,
    has_default_task: bool = False,
) -> Tensor:
    scores, kind = _scores_in(outputs), type(outputs).__name__
    is_cross_entropy = criterion.strength == 0 and criterion.score_scale in (1, "auto")
    if hasattr(scores, _MARK) and not (is_cross_entropy and criterion.entropy == "shannon"):
        raise ValueError("the model has the layer, so its own loss is right: drop trainer_loss")
    if labels is None:
        _refuse("the batch has no 'labels'")
    labels = labels.to(scores.device)
    if labels.shape == (*scores.shape[:-1], 1) and not labels.is_floating_point():
        labels = labels[..., 0]
    if labels.shape[: scores.ndim - 1] != scores.shape[:-1] or "Segment" in kind:
        _refuse(f"labels of shape {tuple(labels.shape)} go with logits of {tuple(scores.shape)}")
    if labels.shape == scores.shape and isinstance(criterion.task, SingleLabelTask):
        _check_probabilities(labels[(labels != criterion.ignore_index).any(-1)], has_default_task)
    if shift_labels is None and scores.ndim > 2 and kind not in _NEVER_SHIFTED:
        _refuse(
            "pass shift_labels=True if each position predicts the next label, as in GPT-2; or "
            "False if not, and then give an encoder-decoder batches with decoder_input_ids"
        )
    if shift_labels:
        # Moving the labels spares a copy of the scores.
        ignored = torch.full_like(labels[:, :1], criterion.ignore_index)
        labels = torch.cat([labels[:, 1:], ignored], 1)
    if num_items_in_batch is None:
        num_items_in_batch = (labels != criterion.ignore_index).sum()
    # The Trainer counts label elements, of which a row can have several. Under DataParallel it
    # gives a count for each device, and expects the loss over their sum.
    per_row = labels.shape[-1] if labels.ndim == scores.ndim else 1
    count = torch.as_tensor(num_items_in_batch, device=scores.device).sum()
    total: Tensor = criterion(scores, labels)
    return total * per_row / (count + (count == 0))


def _scores_in(outputs: Any) -> Tensor:
    if not isinstance(outputs, Mapping):
        return outputs[0]
    if "logits" not in outputs:
        _refuse("the model returns no 'logits'")
    if extra := [name for name in outputs if name.endswith(("_loss", "router_logits"))]:
        _refuse(f"it has a further term, for {extra[0]}")
    return outputs["logits"]


def _check_probabilities(rows: Tensor, has_default_task: bool) -> None:
    """Refuse rows of labels that are label sets, or that may be if no task was named."""
    may_be_sets = has_default_task and len(rows) and ((rows == 0) | (rows == 1)).all()
    if may_be_sets or ((rows.sum(-1) - 1).abs() > _SUM_TOLERANCE).any():
        _refuse(
            "pass the task Hamming() for label sets, or a task such as ZeroOne() for rows of "
            "probabilities, which must sum to 1"
        )
