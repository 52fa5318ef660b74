"""Putting the layer into a model.

A hook on the last linear layer would miss whatever comes after it: a bias, a cap, an upsampling, or
a LoRA update. So the layer is applied where the scores are used. That is in each call of
cross-entropy that the model's `forward` makes, and in the scores that it returns.
"""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from convfy._problem import ScoreScale
from convfy.loss import ConvFY
from convfy.tasks import LabelSetTask, Task
from convfy.tasks._base import IGNORED_LABEL
from convfy.torch._modules import ConvFYLayer
from convfy.transformers import _files as files
from convfy.transformers._heads import (
    Head,
    check_placement,
    head_of,
    problem_type,
    refuse,
    unwrapped,
)
from convfy.transformers._layer import LAYER_NAME, AttachedLayer, Warmup

Model = TypeVar("Model", bound=torch.nn.Module)

WARMUP_STEPS = 50
UNRECORDED_ADAPTER = "_has_adapter_without_convfy_record"
NO_RECORD = (
    "this adapter does not record what loss it was trained with. If that was convfy's, call "
    "attach with its task and strength, and score_scale=1, warmup_steps=0. If it was "
    f"cross-entropy, call attach with warmup_steps={WARMUP_STEPS}"
)


def attach(
    model: Model,
    task: Task | None = None,
    *,
    strength: float = 1.0,
    score_scale: ScoreScale | None = None,
    warmup_steps: int | None = None,
) -> Model:
    """Put this loss into a model, in place, and record it in the config. Return the model.

    The model's own loss then trains for the task, and its logits are ordinary ones. No output
    changes until it trains. A model in which the layer cannot be right is refused.

    A model that was trained with these settings keeps them, and its place in the warm-up. Other
    settings would change its outputs, so they need `warmup_steps`.

    Args:
        model: a Hugging Face model, or a PEFT model around one.
        task: a task with one class in each place, or `Hamming`; `ZeroOne()` by default. One of
            your own must be registered.
        strength: how far the task shapes the loss.
        score_scale: what the scores are multiplied by: a number, or "auto" to follow the strength.
            The default is "auto", but 1 for a head that was loaded already trained, such as a
            language model's, whose scores have their full size.
        warmup_steps: the optimizer's steps over which the strength rises from 0, and the scale
            from 1. The default is 50.
    """
    inner = _pretrained(model)
    task = ConvFYLayer(task).task  # this refuses a task that has no logits
    earlier = _trained_with(inner)
    if score_scale is None:
        score_scale = earlier.loss.score_scale if earlier else _default_scale(inner)
    loss = ConvFY(task, float(strength), score_scale=score_scale)
    warmup = Warmup(loss, WARMUP_STEPS if warmup_steps is None else warmup_steps)
    if earlier and loss == earlier.loss and warmup_steps in (None, earlier.length):
        warmup = earlier
    elif earlier and warmup_steps is None:
        raise ValueError(
            f"the model was trained for {earlier.loss!r:.300}, and other settings change its "
            "outputs. Call restore(model) to keep them, or pass warmup_steps to train on"
        )
    elif warmup_steps is None and not hasattr(inner, LAYER_NAME) and _has_trained_adapter(inner):
        raise ValueError(NO_RECORD)
    layer = install(inner, warmup)
    layer.takes_unrecorded_adapter = warmup_steps is not None or warmup is earlier
    return model


def restore(model: Model) -> Model:
    """Put back the layer that the model's config records, unless the model has it.

    Loading does this by itself, except for a folder in format 1.
    """
    inner = _pretrained(model)
    if hasattr(inner, LAYER_NAME):
        return model
    if (record := getattr(inner.config, files.KEY, None)) is None:
        remark = f": {NO_RECORD}" if _has_trained_adapter(inner) else ""
        raise ValueError(f"the config of this {type(inner).__name__} records no layer{remark}")
    install(inner, Warmup.from_record(record)).without_adapter = Warmup.from_record(record)
    return model


def install(model: Any, warmup: Warmup) -> AttachedLayer:
    """Give the model a layer with these settings, or give them to the layer that it has."""
    head, task = head_of(model), warmup.loss.task
    check_placement(model, task)
    if not hasattr(model, LAYER_NAME):
        _route_forward_through_layer(model, head)
        _add_layer(model, AttachedLayer(warmup))
    layer: AttachedLayer = getattr(model, LAYER_NAME)
    layer.warmup, warmup.record["class"] = warmup, type(model).__name__
    model.config.convfy = warmup.record
    if head.has_problem_type:
        model.config.problem_type = problem_type(task)
    return layer


def _pretrained(model: Any) -> Any:
    if not isinstance(inner := unwrapped(model), transformers.PreTrainedModel):
        raise TypeError(f"convfy takes a Hugging Face model here, got {type(inner).__name__}")
    return inner


def _trained_with(model: Any) -> Warmup | None:
    """Return the settings on which the model's outputs depend, if there are any."""
    if hasattr(model, LAYER_NAME):
        warmup: Warmup = getattr(model, LAYER_NAME).warmup
    elif files.has_format_1(record := getattr(model.config, files.KEY, None)):
        warmup = Warmup.from_record(record)
    else:  # any other record is that of another model with the same config
        return None
    return None if warmup.changes_nothing else warmup


def _default_scale(model: Any) -> ScoreScale:
    """A head is trained if its checkpoint had one, unless that was replaced, with a bias of 0."""
    saved_by = model.config.architectures or ()
    if head_of(model).has_vocabulary:
        return 1.0 if saved_by else "auto"
    biases = [it for it in model.parameters() if it.shape == (model.config.num_labels,)]
    is_new = any(not (it.is_meta or it.any()) for it in biases[-1:])
    return 1.0 if type(model).__name__ in saved_by and not is_new else "auto"


def _has_trained_adapter(model: Any) -> bool:
    configs = getattr(model, "peft_config", {}).values()
    return hasattr(model, UNRECORDED_ADAPTER) or any(it.inference_mode for it in configs)


def _add_layer(model: Any, layer: AttachedLayer) -> None:
    if (backbone := model.base_model) is not model:
        heads = [part for part in model.children() if part is not backbone]
        backbone.register_forward_hook(partial(layer.watch_backbone, heads))
    model.add_module(LAYER_NAME, layer)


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
    def build(self: Any, *arguments: Any, **options: Any) -> None:
        self.__class__ = plain  # until the config's record, if any, has been read
        plain.__init__(self, *arguments, **options)
        if hasattr(self.config, files.KEY):
            restore(self)

    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        return _forward(self, plain.forward, head, arguments, options)

    def generate(self: Any, *arguments: Any, **options: Any) -> Any:
        layer = getattr(self, LAYER_NAME)
        layer.n_generating += 1
        try:
            outputs = plain.generate(self, *arguments, **options)
        finally:
            layer.n_generating -= 1
        if not layer.has_generated:
            refuse(self, "it generates with a part of itself, which does not have the layer")
        return outputs

    def set_state(self: Any, state: dict[str, Any]) -> None:
        plain.__setstate__(self, state)
        if isinstance(old := getattr(self, LAYER_NAME), ConvFYLayer):  # a pickle without warm-up
            delattr(self, LAYER_NAME)
            warmup = Warmup(ConvFY(old.task, old.strength))
            _add_layer(self, AttachedLayer(warmup))
            install(self, warmup)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (plain, head), self.__getstate__()

    methods = {
        "__init__": build,
        "forward": forward,
        "generate": generate,
        "__setstate__": set_state,
    }
    members = {
        name: wraps(getattr(plain, name))(method)
        for name, method in methods.items()
        if hasattr(plain, name)
    }
    # transformers finds much by a class's name and module, and writes the name to the config.
    names = {"__module__": plain.__module__, "__qualname__": plain.__qualname__}
    return type(plain.__name__, (plain,), members | names | {"__reduce_ex__": reduce})


def _blank(plain: type, head: Head) -> Any:
    """Make the model that a pickle fills. Pickles name this function, so it must stay here."""
    return object.__new__(_attached_class(plain, head))


def _forward(
    model: Any, plain: Callable[..., Any], head: Head, arguments: Any, options: dict[str, Any]
) -> Any:
    layer, as_dict = getattr(model, LAYER_NAME), options.get("return_dict")
    is_adapter_off = _is_adapter_off(model)
    as_dict = model.config.return_dict if as_dict is None else as_dict
    options = options if as_dict else options | {"return_dict": True}
    losses = _LayerBeforeLosses(layer, is_adapter_off)
    # Labels come by name, or after at least one input. Without any, spare every call the detour.
    if len(arguments) > 1 or any(options.get(name) is not None for name in _LABELS):
        with losses:
            outputs = plain(model, *arguments, **options)
    else:
        outputs = plain(model, *arguments, **options)
    if any(outputs.get(name) is None for name in head.outputs):
        refuse(model, f"it returned no {head.outputs[0]}, as with use_liger_kernel=True")
    if outputs.get("loss") is not None and torch.compiler.is_compiling() and not losses.sizes:
        # The compiler hides `CrossEntropyLoss` from a mode. It drops what it has traced so far.
        del outputs
        return _uncompiled_forward(
            model, plain, head, arguments, options | {"return_dict": as_dict}
        )
    if outputs.get("loss") is not None:
        _check_losses(model, head, losses.sizes, outputs[head.outputs[0]].shape[head.dim])
    for name in head.outputs:
        outputs[name] = layer(outputs[name], head.dim, is_adapter_off)
    return outputs if as_dict else outputs.to_tuple()


_uncompiled_forward = torch.compiler.disable(_forward)  # type: ignore[no-untyped-call]
_LABELS = "labels", "start_positions", "next_sentence_label"


def _is_adapter_off(model: Any) -> bool:
    """Tell whether PEFT has disabled the model's adapters, which each of its layers then shows."""
    for part in model.modules() if hasattr(model, "peft_config") else ():
        if isinstance(is_off := getattr(part, "disable_adapters", None), bool):
            return is_off
    return False


def _check_losses(model: Any, head: Head, sizes: list[int], size: int) -> None:
    is_count_right = len(sizes) == len(head.outputs) or (head.has_side_heads and sizes)
    if not is_count_right or any(it != size for it in sizes):
        refuse(model, "its loss is not the cross-entropy of the scores that it returns")


class _LayerBeforeLosses(TorchFunctionMode):
    """Sends the input of each cross-entropy through the layer, and notes its number of classes."""

    def __init__(self, layer: AttachedLayer, is_adapter_off: bool) -> None:
        super().__init__()
        self.layer, self.is_multilabel = layer, isinstance(layer.task, LabelSetTask)
        self.is_adapter_off = is_adapter_off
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
            missing, logits = labels == IGNORED_LABEL, self._logits(scores, -1)
            labels = labels.masked_fill(missing, 0).to(logits.dtype)
            arguments = logits.masked_fill(missing, -1e4), labels, *arguments[2:]
        return function(*arguments, **options)

    def _logits(self, scores: Tensor, dim: int) -> Tensor:
        self.sizes.append(scores.shape[dim])
        logits: Tensor = self.layer(scores, dim, self.is_adapter_off)
        return logits
