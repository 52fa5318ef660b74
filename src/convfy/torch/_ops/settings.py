"""A call's settings, their kernel, and the key under which they pass through a custom operator."""

import json
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from convfy._arrays.backend import Device
from convfy._arrays.torch import TORCH
from convfy._checks import finite_number
from convfy._kernels.base import Kernel
from convfy._kernels.target import Target
from convfy._problem import ScoreScale, scale_at
from convfy._serialization import count_registered, deserialize, is_built_in, serialize
from convfy.entropies import Entropy
from convfy.loss import ConvFY, check_row_costs
from convfy.tasks import Task

KERNELS = ("auto", "array", "triton")


class Settings(NamedTuple):
    """The arguments that choose a loss and its kernel, in a form that the compiler can trace."""

    task: Task | None
    strength: float | Tensor
    entropy: str | Entropy
    kernel: str
    score_scale: ScoreScale = 1.0

    def loss(self) -> ConvFY:
        """Return the loss, or raise for a bad argument."""
        if isinstance(self.task, Tensor):
            raise TypeError("task must be a Task, got a tensor: pass class weights as weight=...")
        if self.kernel not in KERNELS:
            raise ValueError(f"kernel must be one of {KERNELS}, got {self.kernel!r}")
        strength = finite_number("strength", self.strength)
        return ConvFY(self.task, strength, self.entropy, score_scale=self.score_scale)


def kernel_for_tensor(settings: Settings, scores: Tensor, costs: Tensor | None) -> Kernel:
    """Return the kernel for (N, C) or (N, C, L) scores."""
    if type(settings.strength) is not float:  # a tensor would be looked up by its identity
        settings = settings._replace(strength=finite_number("strength", settings.strength))
    count = None if costs is None else int(costs.shape[-1])
    device = TORCH.kernel_device(scores)
    return _cached_kernel(settings, int(scores.shape[1]), scores.dtype, device, count)


def kernel_on_device(settings: Settings, scores: Tensor, target: Target) -> Kernel | None:
    """Return a kernel that reads a tensor of strength where it lies, if one serves the call."""
    strength = settings.strength
    if not isinstance(strength, Tensor) or strength.device != scores.device:
        return None
    if strength.ndim or strength.requires_grad:  # `kernel_for_tensor` says what is wrong
        return None
    template = kernel_for_tensor(settings._replace(strength=1.0), scores, target.costs)
    if settings.score_scale == "auto":
        template = replace(template, score_scale=scale_at(strength, "auto"))
    return template.on_device(scores, target, strength)


@lru_cache(maxsize=32)
def _cached_kernel(
    settings: Settings, size: int, dtype: torch.dtype, device: Device, n_decisions: int | None
) -> Kernel:
    loss = settings.loss()
    if n_decisions is not None:
        check_row_costs(loss.task, (size, n_decisions), (size,))
    if settings.kernel != "auto":
        device = "triton" if settings.kernel == "triton" else "array"
    return loss._kernel(size, str(dtype).removeprefix("torch."), device, n_decisions)


_KEYS: dict[tuple[Any, ...], str] = {}
_SETTINGS: dict[str, tuple[Any, ...]] = {}
_PLAIN = (bool, int, float, str, type(None))
# Before 2.12 the compiler takes only plain values for constants.
_TAKES_OBJECTS = torch.__version__ >= "2.12"


def has_key(settings: Settings) -> bool:
    """Tell whether the compiler can trace `key_for`."""
    is_plain = settings.task is None or _plain_fields(settings.task) is not None
    return _TAKES_OBJECTS or (is_plain and isinstance(settings.entropy, str))


def key_for(settings: Settings) -> str:
    """Return the key of all settings but the strength. The compiler takes it for a constant."""
    task, _, entropy, kernel, scale = settings
    scale = scale if isinstance(scale, str) else guard_scalar(scale)
    if (fields := _plain_fields(task)) is not None:
        # By value, since a task made inside the compiled function does not exist yet.
        fields = [f if f is None or isinstance(f, str) else guard_scalar(f) for f in fields]
        return _key(entropy, kernel, scale, type(task), *fields)
    return _key(entropy, kernel, scale, None, task)


def settings_for(key: str, strength: float | Tensor) -> Settings:
    """Return the settings that have this key, at this strength."""
    task, *others = _SETTINGS[key]
    return Settings(task, strength, *others)


def portable_key(settings: Settings) -> str:
    """Return a key that holds all the settings, so that another process can read it."""
    loss = settings.loss()
    values = [loss.task, loss.strength, loss.entropy, settings.kernel, loss.score_scale]
    try:
        return json.dumps(serialize(values))
    except TypeError as error:
        raise TypeError(f"an exported program must hold its task, but {error}") from error


def settings_in(key: str) -> Settings:
    """Return the settings of a `portable_key`."""
    return _read_key(key, count_registered())


@lru_cache(maxsize=32)
def _read_key(key: str, n_registered: int) -> Settings:
    return Settings(*deserialize(json.loads(key)))


def _plain_fields(task: Any) -> list[Any] | None:
    """Return the fields of a built-in task that holds only plain values."""
    fields = [getattr(task, name) for name in getattr(task, "__match_args__", ())]
    return (
        fields if is_built_in(type(task)) and all(isinstance(f, _PLAIN) for f in fields) else None
    )


@torch.compiler.assume_constant_result
def _key(
    entropy: str | Entropy, kernel: str, scale: ScoreScale, task_type: Any, *fields: Any
) -> str:
    described = fields[0] if task_type is None else task_type(*fields), entropy, kernel, scale
    # The text keeps the compiler's cache on disk from confusing the losses of two processes.
    key = _KEYS.setdefault(described, f"{len(_KEYS)}: {scale} {described!r:.300}")
    _SETTINGS[key] = described
    return key
