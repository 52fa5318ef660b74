"""The task's loss as a metric of the Trainer."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from convfy.tasks import LabelSetTask, Task
from convfy.tasks._base import IGNORED_LABEL
from convfy.transformers._heads import Head, check_names, head_of, unwrapped
from convfy.transformers._layer import LAYER_NAME

_SCORES_AT_ONCE = 2**24  # 128 MiB in float64


def compute_metrics(
    model: torch.nn.Module, task: Task | None = None, *, shift_labels: bool | None = None
) -> Callable[..., dict[str, float]]:
    """Return a function for `Trainer(compute_metrics=...)`, which skips the label -100.

    It gives `task_loss`, the mean loss of the Bayes decisions for the model's logits, and for
    `Reject` also `coverage`, the share of places that are answered. Integers in place of logits
    count as decisions. With `batch_eval_metrics=True` it keeps only sums between batches.

    Args:
        model: the model that is evaluated. One without the layer gives the baseline to beat.
        task: the discrete loss; by default the attached one.
        shift_labels: whether each place predicts the next label. By default a language model is
            run once on a few tokens, to see what its own loss does.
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
        shift_labels = _shifts_labels(model)
    task = task or getattr(model, LAYER_NAME).task
    return partial(_metrics, task, head, bool(shift_labels), config=model.config, running=Counter())


class _FirstTarget(TorchFunctionMode):
    """Notes the first label that a cross-entropy is given."""

    label: int | None = None

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is functional.cross_entropy:
            self.label = int(arguments[1].flatten()[0])
        return function(*arguments, **options or {})


def _shifts_labels(model: Any) -> bool:
    tokens, modes = torch.arange(1, 5)[None], {part: part.training for part in model.modules()}
    question = f"pass shift_labels=True or False: {type(model).__name__} does not show which"
    try:
        with torch.no_grad(), _FirstTarget() as first:
            tokens = tokens.to(model.device)
            model.eval()(input_ids=tokens, labels=tokens)
    except Exception as error:  # the model may need other inputs, or be sharded
        raise ValueError(question) from error
    finally:
        for part, mode in modes.items():
            part.training = mode
    if first.label not in (1, 2):
        raise ValueError(question)
    return bool(first.label == 2)


def _metrics(
    task: Task,
    head: Head,
    shifts: bool,
    evaluation: Any,
    compute_result: bool = True,
    config: Any = None,
    running: Counter[str] | None = None,
) -> dict[str, float]:
    sums: Any = Counter() if running is None else running
    try:
        for outputs, labels in _batches(head, evaluation.predictions, evaluation.label_ids):
            outputs, labels = _aligned(task, head, shifts, config, outputs, labels)
            sums.update(_sums(task, head, config, outputs, labels))
    except BaseException:
        sums.clear()
        raise
    if not compute_result:
        return {}
    count = sums.pop("count", 0) or float("nan")
    return {name: sums.pop(name) / count for name in list(sums)}


def _batches(head: Head, predictions: Any, labels: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each of the head's outputs with its labels, for each batch that the Trainer lists."""
    n_outputs = len(head.outputs)
    if isinstance(labels, list) and (n_outputs == 1 or isinstance(labels[0], list | tuple)):
        for batch in zip(predictions, labels, strict=True):
            yield from _batches(head, *batch)
        return
    outputs, labels = (
        [torch.as_tensor(part) for part in it if hasattr(part, "shape")]
        for it in (it if isinstance(it, tuple | list) else [it] for it in (predictions, labels))
    )
    # Further losses, such as a router's, come before the head's outputs, and all else after them.
    outputs = [it for it in outputs if it.ndim > 1 or not it.is_floating_point()]
    if min(len(outputs), len(labels)) < n_outputs:
        raise ValueError(f"compute_metrics needs {head.outputs} or decisions, each with its labels")
    yield from zip(outputs[:n_outputs], labels[:n_outputs], strict=True)


def _aligned(
    task: Task, head: Head, shifts: bool, config: Any, outputs: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Give each place of the labels its logits, on the last axis, or its decision."""
    has_logits, labels = outputs.is_floating_point(), labels.to(outputs.device)
    if head.dim == 1:
        ignored = getattr(config, "semantic_loss_ignore_index", 255)
        labels = labels.long().masked_fill(labels == ignored, IGNORED_LABEL)
        if has_logits:
            outputs = functional.interpolate(outputs.float(), labels.shape[-2:], mode="bilinear")
            outputs = outputs.movedim(1, -1)
    if head.may_be_causal and not has_logits and _is_generated(config, outputs, labels):
        # The Trainer pads both with the padding token. A text that ends early has it as decision.
        padding, outputs = config.pad_token_id, outputs[:, 1:]
        outputs = functional.pad(outputs, (0, labels.shape[1] - outputs.shape[1]), value=padding)
        return outputs.masked_fill(outputs < 0, padding), labels.where(
            labels != padding, IGNORED_LABEL
        )
    if shifts:  # any virtual tokens of a prompt come first
        return outputs[:, -labels.shape[1] : -1], labels[:, 1:]
    return outputs, labels


def _is_generated(config: Any, tokens: Tensor, labels: Tensor) -> bool:
    """Tell the texts of `predict_with_generate` from decisions for the labels' own prefixes."""
    if config.is_encoder_decoder:
        return bool((tokens[:, 0] == config.decoder_start_token_id).all())
    length = min(tokens.shape[1], labels.shape[1])
    tokens, labels = tokens[:, :length], labels[:, :length]
    if (tokens == labels)[(labels != IGNORED_LABEL) & (labels != config.pad_token_id)].all():
        raise ValueError(
            "the predictions repeat the labels, which were part of the prompt: a decoder-only "
            "model needs predict_with_generate=False"
        )
    return False


def _sums(task: Task, head: Head, config: Any, outputs: Tensor, labels: Tensor) -> dict[str, float]:
    """Return the number of labels, and the sum of each metric over them."""
    has_logits = outputs.is_floating_point()
    if isinstance(task, LabelSetTask):
        present = labels != IGNORED_LABEL
        decisions = task.decide(outputs.double().sigmoid()) if has_logits else outputs
        total = task.loss(decisions, labels).sum() * labels.shape[-1]
        return {"count": int(present.sum()), "task_loss": float(total)}
    size = outputs.shape[-1] if has_logits else _count_classes(head, config)
    shape = outputs.shape[:-1] if has_logits else labels.shape
    if labels.is_floating_point() and labels.shape == outputs.shape:  # probabilities
        present = (labels != IGNORED_LABEL).any(-1)
    else:
        labels = labels.reshape(shape)
        present = labels != IGNORED_LABEL
    if has_logits and len(head.outputs) == 2:
        # An answer past the end of a truncated text does not count in the model's loss either.
        present &= labels < outputs.shape[-1]
    decisions, labels = outputs[present], labels[present]
    if has_logits:
        parts = torch.split(decisions, max(1, _SCORES_AT_ONCE // outputs.shape[-1]))
        decisions = torch.cat([task.decide(_probabilities(part)) for part in parts])
    sums = {"count": len(labels), "task_loss": float(task.loss(decisions, labels, size).sum())}
    if task._extra_decisions():
        sums["coverage"] = float(decisions.ne(size or task.size or 0).sum())
    return sums


def _probabilities(rows: Tensor) -> Tensor:
    """Return the softmax of logits, unless `preprocess_logits_for_metrics` has taken it."""
    rows, tolerance = rows.double(), 4 * max(torch.finfo(rows.dtype).eps, 1e-6)
    is_softmax = (rows >= 0).all() and ((rows.sum(-1) - 1).abs() < tolerance).all()
    return rows / rows.sum(-1, keepdim=True) if is_softmax else rows.softmax(-1)


def _count_classes(head: Head, config: Any) -> int | None:
    """Return the number of classes, if the config gives it."""
    if head.has_label_list:
        return int(config.num_labels)
    return config.get_text_config(decoder=True).vocab_size if head.has_vocabulary else None
