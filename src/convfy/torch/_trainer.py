"""An adapter for the Hugging Face Trainer."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from convfy.entropies import Entropy
from convfy.tasks import Task
from convfy.torch._model_code import LAYER_NAME, is_known_to_shift, unwrapped
from convfy.torch._modules import ConvFYLoss

_NEVER_SHIFTED = "TokenClassifierOutput", "MaskedLMOutput"


def trainer_loss(
    task: Task | None = None,
    *,
    strength: float = 1.0,
    entropy: str | Entropy = "shannon",
    label_smoothing: float = 0.0,
    shift_labels: bool | None = None,
) -> Callable[..., Tensor]:
    """Return a function for `Trainer(compute_loss_func=...)`, right under gradient accumulation.

    It replaces the model's loss, so it refuses wherever it cannot tell that it scores the same
    logits against the same labels. `convfy.transformers.attach` serves those models too, and also
    makes their logits right. With `shift_labels`, each position is scored against the next label;
    by default that happens for a model that uses the library's causal loss.
    """
    options: dict[str, Any] = {"label_smoothing": label_smoothing, "reduction": "sum", "dim": -1}
    criterion = ConvFYLoss(task, strength=strength, entropy=entropy, **options)
    return partial(_compute_loss, criterion, shift_labels)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(
        f"trainer_loss cannot tell the model's loss: {reason}. Drop compute_loss_func, and call "
        "convfy.transformers.attach(model, task)"
    )


def _compute_loss(
    criterion: ConvFYLoss,
    shift_labels: bool | None,
    outputs: Any,
    labels: Tensor | None,
    num_items_in_batch: Tensor | int | None = None,
) -> Tensor:
    # The Trainer hands over neither the model nor the batch, but its own frame has both.
    frame: Any = inspect.currentframe()
    model, batch = map(frame.f_back.f_locals.get, ("model", "inputs"))
    is_seen = isinstance(model, torch.nn.Module) and isinstance(batch, Mapping)
    model, batch = (unwrapped(model), batch) if is_seen else (None, {})
    if hasattr(model, LAYER_NAME):
        raise ValueError("the model has the layer, so its own loss is right: drop trainer_loss")
    scores = _scores_in(outputs)
    if labels is None:
        _refuse("the batch has no 'labels'")
    if batch.get("shift_labels") is not None:
        _refuse("the batch has its own shift_labels")
    labels = labels.to(scores.device)
    if labels.shape == (*scores.shape[:-1], 1) and not labels.is_floating_point():
        labels = labels[..., 0]
    if labels.shape[: scores.ndim - 1] != scores.shape[:-1] or "Segment" in type(outputs).__name__:
        _refuse(f"labels of shape {tuple(labels.shape)} go with logits of {tuple(scores.shape)}")
    if "Seq2SeqLM" in type(outputs).__name__ and batch.get("decoder_input_ids") is None:
        _refuse("without decoder_input_ids, the decoder's input comes from the labels")
    if shift_labels is None:
        shift_labels = scores.ndim > 2 and _shifts(model, type(outputs).__name__)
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


def _scores_in(outputs: Any) -> Tensor:
    if not isinstance(outputs, Mapping):
        return outputs[0]
    if "logits" not in outputs:
        _refuse("the model returns no 'logits'")
    if extra := [name for name in outputs if name.endswith(("_loss", "router_logits"))]:
        _refuse(f"it has a further term, for {extra[0]}")
    return outputs["logits"]


def _shifts(model: Any, kind: str) -> bool:
    if kind in _NEVER_SHIFTED or "Seq2SeqLM" in kind:
        return False
    if model is None or "CausalLM" not in kind or not is_known_to_shift(model):
        _refuse("it may or may not shift the labels, and shift_labels is not True or False")
    return True
