"""Connecting the passes to autograd, `torch.func` and `torch.compile`.

No one mechanism serves all three. Eager autograd gets a lean `Function`, the compiler gets custom
operators, and transforms and higher derivatives go through the core's differentiable code.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from convfy.backends.torch_private import is_batched_gradient, is_transformed
from convfy.entropies import Entropy
from convfy.targets import weighted_class_losses
from convfy.tasks import Task
from convfy.torch.passes import SUMMARY_ROWS, Passes, Target, passes_for, weighted, working_dtype


class Settings(NamedTuple):
    """The arguments of `Passes`, in a form that the compiler can trace."""

    task: Task | None
    strength: float
    entropy: str | Entropy
    kernel: str


def row_values(settings: Settings, scores: Tensor, target: Target) -> Tensor:
    """Return what `Passes.forward` does, connected to whatever is differentiating."""
    labels, _, costs = target
    learned = (labels is not None and labels.requires_grad) or (
        costs is not None and costs.requires_grad
    )
    if is_transformed() or learned:
        return _through_core(settings, scores, target)
    if torch.compiler.is_compiling():
        return _forward(scores, *target, *_operator_arguments(settings))[0]
    passes = passes_for(*settings)
    if scores.requires_grad and torch.is_grad_enabled():
        return _Values.apply(scores, *target, passes)
    return passes.forward(scores, target, False)[0]


def class_losses(
    settings: Settings, scores: Tensor, weights: Tensor, costs: Tensor | None
) -> Tensor:
    """Return each row's sum over the classes of weight times loss."""
    if costs is not None:
        return _class_losses_through_core(settings, scores, weights, costs)
    if torch.compiler.is_compiling():
        entropies = _entropies(scores.detach(), *_operator_arguments(settings))
    else:
        entropies = passes_for(*settings).solver(scores).problem.class_entropies(scores)
    conjugate = row_values(settings, scores, Target(None))
    return weighted_class_losses(scores, conjugate, entropies, weights)


# A custom operator would give zeros under `jvp`, so the compiler must step aside.
@torch.compiler.disable
def _through_core(settings: Settings, scores: Tensor, target: Target) -> Tensor:
    return passes_for(*settings).differentiable(scores, target, False)[0]


@torch.compiler.disable
def _class_losses_through_core(
    settings: Settings, scores: Tensor, weights: Tensor, costs: Tensor
) -> Tensor:
    batch = passes_for(*settings).loss.batch(scores, costs)
    return batch.weighted(batch.against_classes(weights))


def gradient_through_core(
    passes: Passes, scores: Tensor, target: Target, weights: Tensor
) -> Tensor:
    """The backward pass, for when it is differentiated or batched in its turn."""
    return weighted(passes.differentiable(scores, target, True)[1], weights, target).to(
        scores.dtype
    )


def is_followed(weights: Tensor) -> bool:
    """Tell whether the backward pass is itself being differentiated or batched."""
    return torch.is_grad_enabled() or is_transformed() or is_batched_gradient(weights)


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, *arguments: Any) -> Tensor:
        labels, ctx.ignore_index, costs, ctx.passes = arguments
        values, saved = ctx.passes.forward(scores, Target(*arguments[:3]), True)
        ctx.save_for_backward(scores, labels, costs, saved)
        return values

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> Any:
        scores, labels, costs, saved = ctx.saved_tensors
        target = Target(labels, ctx.ignore_index, costs)
        if is_followed(weights):
            return gradient_through_core(ctx.passes, scores, target, weights), *[None] * 4
        return ctx.passes.backward(scores, target, saved, weights), *[None] * 4


# Operators take only tensors and plain values, so a task and an entropy travel under a key.
_KEYS: dict[tuple[Any, ...], str] = {}
_SETTINGS: dict[str, tuple[Any, ...]] = {}
_PLAIN = (bool, int, float, str, type(None))


def _operator_arguments(settings: Settings) -> tuple[str, float]:
    task, strength, entropy, kernel = settings
    fields = [getattr(task, name) for name in getattr(task, "__match_args__", ())]
    if type(task).__module__.startswith("convfy.") and all(isinstance(f, _PLAIN) for f in fields):
        # By value, since a task made inside the compiled function does not exist yet.
        fields = [f if isinstance(f, str | None) else guard_scalar(f) for f in fields]
        return _key(entropy, kernel, type(task), *fields), strength
    return _key(entropy, kernel, None, task), strength


@torch.compiler.assume_constant_result
def _key(entropy: str | Entropy, kernel: str, task_type: Any, *fields: Any) -> str:
    described = fields[0] if task_type is None else task_type(*fields), entropy, kernel
    # The text keeps the compiler's cache on disk from confusing the losses of two processes.
    key = _KEYS.setdefault(described, f"{len(_KEYS)}: {described!r:.300}")
    _SETTINGS[key] = described
    return key


def _passes(key: str, strength: float) -> Passes:
    task, entropy, kernel = _SETTINGS[key]
    return passes_for(task, strength, entropy, kernel)


_ARGUMENTS = (
    "Tensor scores, Tensor? labels, int? ignore_index, Tensor? costs, str key, float strength"
)


@torch.library.custom_op(
    "convfy::forward", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)"
)
def _forward(scores: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    values, saved = _passes(*arguments[3:]).forward(scores, Target(*arguments[:3]), True)
    return values.contiguous(), saved.contiguous()


@_forward.register_fake
def _(scores: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    rows, dtype = scores.shape[0], working_dtype(scores)
    passes = _passes(arguments[3], guard_scalar(arguments[4]))
    shape = (
        (SUMMARY_ROWS, rows)
        if passes.saves_summary(scores, Target(*arguments[:3]))
        else scores.shape
    )
    return scores.new_empty(rows, dtype=dtype), scores.new_empty(shape, dtype=dtype)


@torch.library.custom_op(
    "convfy::backward",
    mutates_args=(),
    schema=f"({_ARGUMENTS}, Tensor saved, Tensor weights) -> Tensor",
)
def _backward(scores: Tensor, *arguments: Any) -> Tensor:
    passes = _passes(*arguments[3:5])
    return passes.backward(scores, Target(*arguments[:3]), *arguments[5:]).contiguous()


@_backward.register_fake
def _(scores: Tensor, *_: Any) -> Tensor:
    return scores.new_empty(scores.shape)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    scores, labels, ctx.ignore_index, costs, *ctx.key = inputs
    ctx.save_for_backward(scores, labels, costs, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, weights: Tensor, _: None) -> Any:
    scores, labels, costs, saved = ctx.saved_tensors
    target = Target(labels, ctx.ignore_index, costs)
    if is_followed(weights):
        return gradient_through_core(_passes(*ctx.key), scores, target, weights), *[None] * 5
    return _backward(scores, *target, *ctx.key, saved, weights), *[None] * 5


_forward.register_autograd(_differentiate, setup_context=_save)


@torch.library.custom_op("convfy::class_entropies", mutates_args=())
def _entropies(scores: Tensor, key: str, strength: float) -> Tensor:
    entropies = _passes(key, strength).solver(scores).problem.class_entropies(scores)
    return entropies.to(working_dtype(scores), copy=True)


@_entropies.register_fake
def _(scores: Tensor, key: str, strength: float) -> Tensor:
    return scores.new_empty(scores.shape[-1], dtype=working_dtype(scores))
