"""`ConvFYLoss` and `ConvFYLayer`, with the settings and the checkpoint that they share."""

from typing import Any

import torch
from torch import Tensor

from convfy._kernels.table import check_triton
from convfy._problem import ScoreScale
from convfy.entropies import Entropy
from convfy.tasks import Task
from convfy.tasks._base import built_in_base
from convfy.torch import _checkpoints as checkpoints
from convfy.torch._functional import check_options, conv_fy_loss
from convfy.torch._ops.inference import infer
from convfy.torch._ops.settings import Settings
from convfy.torch._ops.smoothing import Smoothing

_KEY = "_extra_state"


class BuffersAndExtraState(dict[str, Any]):
    """accelerate loads each key of a checkpoint into a module's buffers, and knows no extra state.

    So that key can be read and set here, though it is not listed among the buffers.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module

    def __contains__(self, name: object) -> bool:
        return name == _KEY or super().__contains__(name)

    def __missing__(self, name: str) -> Tensor:
        if name != _KEY:
            raise KeyError(name)
        return self.module.get_extra_state()

    def __setitem__(self, name: str, value: Any) -> None:
        if name == _KEY:
            self.module.set_extra_state(value)
        else:
            super().__setitem__(name, value)


class SettingsModule(torch.nn.Module):
    score_scale: ScoreScale = 1.0  # for pickles that have none

    def __init__(
        self,
        task: Task | None,
        strength: float | Tensor,
        entropy: str | Entropy,
        score_scale: ScoreScale,
        dim: int,
        kernel: str,
    ) -> None:
        super().__init__()
        self._buffers = BuffersAndExtraState(self)
        loss = Settings(task, strength, entropy, kernel, score_scale).loss()
        if kernel == "triton" and built_in_base(type(loss.task)):  # another task needs its size
            check_triton(loss.task, loss.entropy)
        self.task = loss.task
        self.strength = strength if isinstance(strength, Tensor) else loss.strength
        self.entropy = entropy
        self.score_scale = loss.score_scale
        self.dim = dim
        self.kernel = kernel

    def extra_repr(self) -> str:
        scale = "" if self.score_scale == 1 else f", score_scale={self.score_scale!r}"
        return f"{self.task!r}, strength={self.strength}, entropy={self.entropy!r}{scale}"

    def _settings(self) -> Settings:
        return Settings(self.task, self.strength, self.entropy, self.kernel, self.score_scale)

    # Buffers would be rounded by `.half()`, and replaced with empty ones by `from_pretrained`.

    def get_extra_state(self) -> Tensor:
        """Return the strength, the scale, the task and the entropy, for `state_dict`."""
        return checkpoints.packed(self._settings().loss())

    def set_extra_state(self, state: Tensor) -> None:
        """Take a checkpoint's strength, scale and costs, and refuse another task or entropy."""
        loss, _ = checkpoints.unpacked(state, self._settings().loss())
        self.task, self.score_scale = loss.task, loss.score_scale
        if isinstance(self.strength, Tensor):
            self.strength.fill_(loss.strength)
        else:
            self.strength = loss.strength

    def __setattr__(self, name: str, value: Any) -> None:
        # `from_pretrained` assigns an uninitialised tensor to each key that a checkpoint lacks.
        if name != _KEY:
            super().__setattr__(name, value)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        # Checkpoints of version 0.1 have no settings, and only a cost matrix has a key.
        own, key = self.task._checkpoint_costs(), prefix + "costs"
        if own is None or key in state:
            if own is not None:
                costs = state.pop(key)  # `state` is torch's own copy
                if costs.shape != own.shape:
                    raise ValueError(f"{key} has shape {tuple(costs.shape)}, not {own.shape}")
                self.task = self.task._replaced(costs=costs)
            state.setdefault(prefix + _KEY, self.get_extra_state())
        super()._load_from_state_dict(state, prefix, *rest)


class ConvFYLoss(SettingsModule):
    """A replacement for `torch.nn.CrossEntropyLoss` that trains for a task's discrete loss.

    Inputs, targets, `weight`, `ignore_index`, `reduction` and `label_smoothing` mean what they do
    there. Use `predict` and `predict_proba` in place of argmax and softmax.

    Args:
        task: the discrete loss; `ZeroOne()` by default.
        strength: how far the task shapes the loss. At 0 this is cross-entropy. A tensor can
            be changed in place, and compiled code follows it.
        entropy: "shannon", "squared", "tsallis" or an `Entropy`.
        score_scale: what the scores are multiplied by, here and in the predictions: a number, or
            "auto" for 1 + 2 sqrt(strength), with which Adam can keep its learning rate.
        weight: a weight for each class. It says how much each counts, so it moves the decisions.
        ignore_index: rows with this label, or with it for every probability, have loss 0 and
            gradient 0, whatever their scores. In a label set it also marks a missing label.
        reduction: "mean", "sum" or "none". The mean of no rows is 0, where torch gives NaN.
        label_smoothing: the share of each label to spread over the classes that are not masked.
            The predictions undo it.
        dim: the axis of the classes; use -1 for (batch, tokens, vocabulary).
        kernel: "auto" uses compiled kernels on the CPU and on CUDA, where there are any. "array"
            always uses array code, and "triton" the GPU kernels, without their first check.

    >>> import torch
    >>> from convfy.tasks import CostMatrix
    >>> criterion = ConvFYLoss(CostMatrix([[0, 1], [10, 0]]))
    >>> scores = torch.tensor([[1.0, 0.0]])
    >>> criterion(scores, torch.tensor([1]))
    tensor(1.3873)
    >>> criterion.predict(scores)
    tensor([1])
    """

    weight: Tensor | None

    def __init__(
        self,
        task: Task | None = None,
        *,
        strength: float | Tensor = 1.0,
        entropy: str | Entropy = "shannon",
        score_scale: ScoreScale = 1.0,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        dim: int = 1,
        kernel: str = "auto",
    ) -> None:
        super().__init__(task, strength, entropy, score_scale, dim, kernel)
        check_options(reduction, label_smoothing)
        self.register_buffer("weight", weight)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing

    def forward(self, input: Tensor, target: Tensor, costs: Tensor | None = None) -> Tensor:
        """Return the loss, in float32 for half-precision scores.

        `costs` gives each row a cost matrix of its own, as [..., true class, decision].
        """
        return conv_fy_loss(
            input,
            target,
            self.task,
            strength=self.strength,
            entropy=self.entropy,
            score_scale=self.score_scale,
            weight=self._buffers["weight"],  # Module.__getattr__ is slow
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            dim=self.dim,
            kernel=self.kernel,
            costs=costs,
        )

    def predict(self, input: Tensor, costs: Tensor | None = None) -> Tensor:
        """Return the decision for each row of scores; `tasks.NO_DECISION` where they are NaN.

        A label set or a ranking lies along `dim`, as its target does. Top-k adds a last axis.
        """
        # Smoothing keeps the order of the classes, and accuracy needs no more than that.
        is_accuracy = getattr(self.task, "_is_error_rate", False) and costs is None
        smoothing = None if is_accuracy and self.weight is None else self._smoothing()
        return infer("decide", self._settings(), input, self.dim, costs, smoothing)

    def predict_proba(self, input: Tensor, costs: Tensor | None = None) -> Tensor:
        """Return the estimated probabilities, in the shape of the scores."""
        return infer("probabilities", self._settings(), input, self.dim, costs, self._smoothing())

    def _smoothing(self) -> Smoothing | None:
        # Smoothing of 1 leaves nothing of the labels to recover.
        is_undone = 0 < self.label_smoothing < 1
        return Smoothing(self.label_smoothing, self.weight) if is_undone else None


class ConvFYLayer(SettingsModule):
    """Turns scores into ordinary logits, so that a cross-entropy after it trains with this loss.

    It returns log p, for the estimated probabilities p, and passes gradients straight through.
    The gradient of cross-entropy is then p less the label, which is that of `ConvFYLoss`. Softmax
    of the result is right, and `task.decide` of that is the decision; for 0-1 loss, so is argmax.
    For `Hamming` it returns log odds, for `BCEWithLogitsLoss`. At strength 0 it only scales.

    The result is float32 for half-precision scores, whose own type would round the best classes
    together. A second derivative through the layer raises, as does forward mode.

    Args:
        task: a task with one class in each row, or `Hamming`; `ZeroOne()` by default.
        strength: how far the task shapes the loss.
        score_scale: as for `ConvFYLoss`.
        dim: the axis of the classes; use -1 for (batch, tokens, vocabulary).
        kernel: as for `ConvFYLoss`.

    >>> import torch
    >>> ConvFYLayer()(torch.tensor([[2.0, 0.0, 0.0]])).softmax(1)
    tensor([[0.5761, 0.2119, 0.2119]])
    """

    def __init__(
        self,
        task: Task | None = None,
        *,
        strength: float | Tensor = 1.0,
        score_scale: ScoreScale = 1.0,
        dim: int = 1,
        kernel: str = "auto",
    ) -> None:
        super().__init__(task, strength, "shannon", score_scale, dim, kernel)
        if not self.task._has_logits:
            raise ValueError(
                f"ConvFYLayer serves tasks with one class in each row, and Hamming, not "
                f"{self.task}: train with ConvFYLoss"
            )

    def forward(self, input: Tensor, costs: Tensor | None = None) -> Tensor:
        """Return the logits. `costs` gives each row a matrix, as [..., true class, decision]."""
        return infer("logits", self._settings(), input, self.dim, costs)
