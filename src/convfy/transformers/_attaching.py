"""Putting the layer into a model.

A hook on the last linear layer would miss whatever comes after it: a bias, a cap, an upsampling, or
a LoRA update. So the layer is applied where the scores are used. That is in each call of
cross-entropy that the model's `forward` makes, and in the scores that it returns.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from convfy._serialization import UnregisteredError, deserialize, serialize
from convfy.loss import ConvFY
from convfy.tasks import LabelSetTask, Task
from convfy.torch._model_code import LAYER_NAME, unwrapped
from convfy.torch._modules import ConvFYLayer
from convfy.transformers._heads import Head, check_placement, head_of, problem_type, refuse

Model = TypeVar("Model", bound=torch.nn.Module)

IGNORED = -100
_FORMAT_VERSION = 1


def attach(model: Model, task: Task | None = None, *, strength: float = 1.0) -> Model:
    """Put a `ConvFYLayer` into a model, in place, and record it in the config. Return the model.

    The model's own loss then trains for the task, and its logits are ordinary ones. A model in
    which the layer cannot be right is refused. Attaching again replaces the layer.

    Args:
        model: a Hugging Face model, or a PEFT model around one.
        task: a task with one class in each place, or `Hamming`; `ZeroOne()` by default. One of
            your own must be registered.
        strength: how far the task shapes the loss.
    """
    inner = unwrapped(model)
    if not isinstance(inner, transformers.PreTrainedModel):
        raise TypeError(f"attach takes a Hugging Face model, got {type(inner).__name__}")
    head = head_of(inner)
    layer = ConvFYLayer(task, strength=float(strength), dim=head.dim)
    record = {"format": _FORMAT_VERSION, "task": serialize(layer.task), "strength": layer.strength}
    check_placement(inner, layer.task)
    if not hasattr(inner, LAYER_NAME):
        _route_forward_through_layer(inner, head)
    inner.add_module(LAYER_NAME, layer)
    inner.config.convfy = record
    if head.has_problem_type:
        inner.config.problem_type = problem_type(layer.task)
    return model


def restore(model: Model) -> Model:
    """Put back the layer that the model's config records, after `from_pretrained`."""
    inner = unwrapped(model)
    record = getattr(getattr(inner, "config", None), "convfy", None)
    if record is None:
        raise ValueError(
            f"the config of this {type(inner).__name__} records no layer. A PEFT adapter is saved "
            "without the config: call attach(model, task, strength=...) as in training"
        )
    return attach(model, **_read_record(record))


def _read_record(record: Any) -> dict[str, Any]:
    """Return the arguments of `attach` that a config's entry holds."""
    try:
        if record["format"] <= _FORMAT_VERSION:
            task = deserialize(record["task"])
            if not isinstance(task, Task):
                raise TypeError(f"{task!r:.100} is no task")
            return {"task": task, "strength": ConvFY(task, record["strength"]).strength}
    except UnregisteredError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"the entry 'convfy' of the model's config is damaged ({error!r}): {record!r:.300}"
        ) from error
    raise ValueError(f"the layer is recorded in format {record['format']}: upgrade convfy")


def _route_forward_through_layer(model: Any, head: Head) -> None:
    # A subclass, since PEFT bypasses hooks, and copies of a model would share a bound method.
    is_dispatched = "_old_forward" in vars(model)  # accelerate's wrapper for `device_map`
    if "forward" in vars(model) and not is_dispatched:
        refuse(model, "its forward method has been replaced. Attach before preparing or training")
    if any(hasattr(part, LAYER_NAME) for part in model.modules()):
        refuse(model, "a part of it already has the layer")
    model.__class__ = _attached_class(model.__class__, head)
    if is_dispatched:
        model._old_forward = type(model).forward.__get__(model)


@cache
def _attached_class(plain: Any, head: Head) -> type:
    @wraps(plain.forward)
    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        return _forward(self, plain.forward, head, arguments, options)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (plain, head), self.__getstate__()

    # transformers finds much by a class's name and module, and writes the name to the config.
    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": plain.__module__}
    return type(plain.__name__, (plain,), members | {"__qualname__": plain.__qualname__})


def _blank(plain: type, head: Head) -> Any:
    """Make the model that a pickle fills. Pickles name this function, so it must stay here."""
    return object.__new__(_attached_class(plain, head))


def _forward(
    model: Any, plain: Callable[..., Any], head: Head, arguments: Any, options: dict[str, Any]
) -> Any:
    layer, as_dict = getattr(model, LAYER_NAME), options.get("return_dict")
    as_dict = model.config.return_dict if as_dict is None else as_dict
    options = options if as_dict else options | {"return_dict": True}
    losses = _LayerBeforeLosses(layer)
    # Labels come by name, or after at least one input. Without any, spare every call the detour.
    if len(arguments) > 1 or any(options.get(name) is not None for name in _LABELS):
        with losses:
            outputs = plain(model, *arguments, **options)
    else:
        outputs = plain(model, *arguments, **options)
    if any(outputs.get(name) is None for name in head.outputs):
        refuse(model, f"it returned no {head.outputs[0]}, as happens with a fused loss")
    if outputs.get("loss") is not None:
        _check_losses(model, head, losses.sizes, outputs[head.outputs[0]].shape[head.dim])
    for name in head.outputs:
        outputs[name] = layer(outputs[name])
    return outputs if as_dict else outputs.to_tuple()


_LABELS = "labels", "start_positions", "next_sentence_label"


def _check_losses(model: Any, head: Head, sizes: list[int], size: int) -> None:
    is_count_right = len(sizes) == len(head.outputs) or (head.has_side_heads and sizes)
    if not is_count_right or any(it != size for it in sizes):
        refuse(model, "its loss is not the cross-entropy of the scores that it returns")


class _LayerBeforeLosses(TorchFunctionMode):
    """Sends the input of each cross-entropy through the layer, and notes its number of classes."""

    def __init__(self, layer: ConvFYLayer) -> None:
        super().__init__()
        self.layer, self.is_multilabel = layer, isinstance(layer.task, LabelSetTask)
        self.sizes: list[int] = []

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if function is functional.cross_entropy and not self.is_multilabel:
            arguments = self._logits(arguments[0], 1), *arguments[1:]
        elif function is functional.binary_cross_entropy_with_logits and self.is_multilabel:
            scores, labels = arguments[:2]
            # A logit this low, with the label 0, has no loss and no gradient.
            missing, logits = labels == IGNORED, self._logits(scores, -1)
            labels = labels.masked_fill(missing, 0).to(logits.dtype)
            arguments = logits.masked_fill(missing, -1e4), labels, *arguments[2:]
        return function(*arguments, **options)

    def _logits(self, scores: Tensor, dim: int) -> Tensor:
        self.sizes.append(scores.shape[dim])
        return self.layer.along(scores, dim)
