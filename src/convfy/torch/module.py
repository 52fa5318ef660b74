"""`ConvFYLoss`."""

from typing import Any

import torch
from torch import Tensor

from convfy.entropies import Entropy
from convfy.errors import finite_number
from convfy.loss import ConvFY
from convfy.tasks import CostMatrix, SingleLabelTask, Task
from convfy.torch import checkpoints
from convfy.torch.functional import check_options, class_axis, classes_last, conv_fy_loss
from convfy.torch.passes import passes_for


class ConvFYLoss(torch.nn.Module):
    """A replacement for `torch.nn.CrossEntropyLoss` that trains for a task's discrete loss.

    Inputs, targets, `weight`, `ignore_index`, `reduction` and `label_smoothing` mean what they do
    there. Use `predict` and `predict_proba` in place of argmax and softmax.

    Args:
        task: the discrete loss; `ZeroOne()` by default.
        strength: how far the task shapes the loss. At 0 this is cross-entropy.
        entropy: "shannon", "squared", "tsallis" or an `Entropy`.
        weight: a weight for each class. Like smoothing, it moves the best decision.
        ignore_index: rows with this label, or with it for every probability, have loss 0 and
            gradient 0, whatever their scores.
        reduction: "mean", "sum" or "none". The mean of no rows is 0, where torch gives NaN.
        label_smoothing: the share of each label to spread over the classes that are not masked.
        dim: the axis of the classes; use -1 for (batch, tokens, vocabulary).
        kernel: "auto" uses the compiled kernels on the CPU and array code elsewhere. "array"
            always uses array code, and "triton" the GPU kernel for 0-1 loss.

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
        strength: float = 1.0,
        entropy: str | Entropy = "shannon",
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        dim: int = 1,
        kernel: str = "auto",
    ) -> None:
        super().__init__()
        check_options(reduction, label_smoothing)
        self.strength = finite_number("strength", strength)
        self.task = passes_for(task, self.strength, entropy, kernel).loss.task
        self.entropy = entropy
        self.register_buffer("weight", weight)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.dim = dim
        self.kernel = kernel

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
            weight=self._buffers["weight"],  # Module.__getattr__ is slow
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            dim=self.dim,
            kernel=self.kernel,
            costs=costs,
        )

    @torch.compiler.disable
    def predict(self, input: Tensor, costs: Tensor | None = None) -> Tensor:
        """Return the decision for each row of scores; `tasks.NO_DECISION` where they are NaN.

        A label set or a ranking lies along `dim`, as its target does. Top-k adds a last axis.
        """
        decisions: Tensor = self._core().predict(classes_last(input, self.dim), costs=costs)
        if isinstance(self.task, SingleLabelTask) or decisions.ndim != input.ndim:
            return decisions
        return decisions.movedim(-1, class_axis(input, self.dim))

    @torch.compiler.disable
    def predict_proba(self, input: Tensor, costs: Tensor | None = None) -> Tensor:
        """Return the estimated probabilities, in the shape of the scores."""
        mean: Tensor = self._core().predict_proba(classes_last(input, self.dim), costs=costs)
        return mean.movedim(-1, class_axis(input, self.dim))

    def extra_repr(self) -> str:
        return f"{self.task!r}, strength={self.strength}, entropy={self.entropy!r}"

    def _core(self) -> ConvFY:
        strength = finite_number("strength", self.strength)
        return passes_for(self.task, strength, self.entropy, self.kernel).loss

    # Buffers would be rounded by `.half()`, and replaced with empty ones by `from_pretrained`.

    def get_extra_state(self) -> Tensor:
        """Return the strength, the task and the entropy, for `state_dict`."""
        return checkpoints.packed(self._core())

    def set_extra_state(self, state: Tensor) -> None:
        """Take the strength and any costs of a checkpoint, and refuse another task or entropy."""
        loss = checkpoints.unpacked(state, self._core())
        self.task, self.strength = loss.task, loss.strength

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        # Checkpoints of version 0.1 have no settings, and only a cost matrix has a key.
        task, key = self.task, prefix + "costs"
        if isinstance(task, CostMatrix) and key in state:
            costs = state.pop(key)  # `state` is torch's own copy
            if costs.shape != task.costs.shape:
                raise ValueError(f"{key} has shape {tuple(costs.shape)}, not {task.costs.shape}")
            self.task = CostMatrix(costs, task.classes, task.decisions)
            state.setdefault(prefix + "_extra_state", self.get_extra_state())
        elif not isinstance(task, CostMatrix):
            state.setdefault(prefix + "_extra_state", self.get_extra_state())
        super()._load_from_state_dict(state, prefix, *rest)
