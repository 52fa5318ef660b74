"""Connecting the passes to autograd, `torch.func` and `torch.compile`.

No one mechanism serves all three. Eager autograd gets a lean `Function`, the compiler gets custom
operators, and transforms and higher derivatives go through the core's differentiable code.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from convfy.backends import backend_of
from convfy.backends.torch import is_transformed
from convfy.entropies import Entropy
from convfy.tasks import Task
from convfy.torch.passes import SUMMARY_ROWS, Passes, passes_for, weighted, working_dtype


class Settings(NamedTuple):
    """The arguments of `Passes`, in a form that the compiler can trace."""

    task: Task | None
    strength: float
    entropy: str | Entropy
    kernel: str


def row_values(
    settings: Settings, scores: Tensor, labels: Tensor | None, ignore_index: int
) -> Tensor:
    """Return what `Passes.forward` does, connected to whatever is differentiating."""
    if is_transformed():
        return _transformable(settings, scores, labels, ignore_index)
    if torch.compiler.is_compiling():
        return _forward(scores, labels, ignore_index, *_operator_arguments(settings))[0]
    passes = passes_for(*settings)
    if scores.requires_grad and torch.is_grad_enabled():
        return _Values.apply(scores, labels, ignore_index, passes)
    return passes.forward(scores, labels, ignore_index, False)[0]


def class_entropies(settings: Settings, scores: Tensor) -> Tensor:
    """Return `Problem.class_entropies` on the scores' device."""
    if torch.compiler.is_compiling():
        return _entropies(scores.detach(), *_operator_arguments(settings))
    return _constant_entropies(passes_for(*settings), scores)


def _constant_entropies(passes: Passes, scores: Tensor) -> Tensor:
    entropies = passes.solver(scores).problem.class_entropies
    return backend_of(scores).constant(entropies, scores)


# A custom operator would give zeros under `jvp`, so the compiler must step aside.
@torch.compiler.disable
def _transformable(
    settings: Settings, scores: Tensor, labels: Tensor | None, ignore_index: int
) -> Tensor:
    return passes_for(*settings).differentiable(scores, labels, ignore_index, False)[0]


def gradient_through_core(
    passes: Passes, scores: Tensor, labels: Tensor | None, ignore_index: int, weights: Tensor
) -> Tensor:
    """The backward pass, for when it is differentiated or batched in its turn."""
    _, grads = passes.differentiable(scores, labels, ignore_index, True)
    return weighted(grads, weights, labels, ignore_index).to(scores.dtype)


def is_followed(weights: Tensor) -> bool:
    """Tell whether the backward pass is itself being differentiated or batched."""
    return torch.is_grad_enabled() or is_transformed() or is_legacy_batchedtensor(weights)


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, labels: Tensor | None, ignore_index: int, passes: Passes
    ) -> Tensor:
        values, saved = passes.forward(scores, labels, ignore_index, True)
        ctx.save_for_backward(scores, labels, saved)
        ctx.settings = ignore_index, passes
        return values

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> Any:
        scores, labels, saved = ctx.saved_tensors
        ignore_index, passes = ctx.settings
        if is_followed(weights):
            return (
                gradient_through_core(passes, scores, labels, ignore_index, weights),
                None,
                None,
                None,
            )
        return passes.backward(scores, labels, ignore_index, saved, weights), None, None, None


# Operators take only tensors and plain values, so a task and an entropy travel under a key.
_KEYS: dict[tuple[Any, ...], str] = {}
_SETTINGS: dict[str, tuple[Any, ...]] = {}
_PLAIN = (bool, int, float, str, type(None))


def _operator_arguments(settings: Settings) -> tuple[str, float]:
    task, strength, entropy, kernel = settings
    fields = [getattr(task, name) for name in getattr(task, "__match_args__", ())]
    if type(task).__module__.startswith("convfy.") and all(isinstance(f, _PLAIN) for f in fields):
        # By value, since a task made inside the compiled function does not exist yet.
        fields = [None if field is None else guard_scalar(field) for field in fields]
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


@torch.library.custom_op("convfy::forward", mutates_args=())
def _forward(
    scores: Tensor, labels: Tensor | None, ignore_index: int, key: str, strength: float
) -> tuple[Tensor, Tensor]:
    values, saved = _passes(key, strength).forward(scores, labels, ignore_index, True)
    return values.contiguous(), saved.contiguous()


@_forward.register_fake
def _(
    scores: Tensor, labels: Tensor | None, ignore_index: int, key: str, strength: float
) -> tuple[Tensor, Tensor]:
    rows, dtype = scores.shape[0], working_dtype(scores)
    summary = _passes(key, guard_scalar(strength)).saves_summary(scores)
    shape = (SUMMARY_ROWS, rows) if summary else scores.shape
    return scores.new_empty(rows, dtype=dtype), scores.new_empty(shape, dtype=dtype)


@torch.library.custom_op("convfy::backward", mutates_args=())
def _backward(
    scores: Tensor,
    labels: Tensor | None,
    ignore_index: int,
    key: str,
    strength: float,
    saved: Tensor,
    weights: Tensor,
) -> Tensor:
    passes = _passes(key, strength)
    return passes.backward(scores, labels, ignore_index, saved, weights).contiguous()


@_backward.register_fake
def _(scores: Tensor, *_: Any) -> Tensor:
    return scores.new_empty(scores.shape)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:2], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[2:]


def _differentiate(ctx: Any, weights: Tensor, _: None) -> Any:
    scores, labels, saved = ctx.saved_tensors
    ignore_index, *key = ctx.settings
    if is_followed(weights):
        grads = gradient_through_core(_passes(*key), scores, labels, ignore_index, weights)
    else:
        grads = _backward(scores, labels, *ctx.settings, saved, weights)
    return grads, None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)


@torch.library.custom_op("convfy::class_entropies", mutates_args=())
def _entropies(scores: Tensor, key: str, strength: float) -> Tensor:
    return _constant_entropies(_passes(key, strength), scores).to(working_dtype(scores), copy=True)


@_entropies.register_fake
def _(scores: Tensor, key: str, strength: float) -> Tensor:
    return scores.new_empty(scores.shape[-1], dtype=working_dtype(scores))
