"""`linear_conv_fy_loss` and `LinearConvFYLoss`: a last layer and the loss in one step."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from convfy._arrays.torch import TORCH
from convfy._kernels.target import Reduction
from convfy._problem import ScoreScale
from convfy.entropies import Entropy
from convfy.tasks import SingleLabelTask, Task
from convfy.torch._functional import check_options, conv_fy_loss, read_target
from convfy.torch._modules import ConvFYLoss
from convfy.torch._ops.layout import Layout, is_sharded
from convfy.torch._ops.linear import (
    LinearInputs,
    ScoreOptions,
    capped,
    linear_loss_of,
    rows_in_a_chunk,
)
from convfy.torch._ops.settings import Settings

_TORCH_SETTINGS = "weight", "reduction", "ignore_index", "label_smoothing"
_CRITERION_SETTINGS = "task", "strength", "entropy", "score_scale", "kernel", *_TORCH_SETTINGS


def linear_conv_fy_loss(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    task: Task | None = None,
    *,
    linear_bias: Tensor | None = None,
    strength: float | Tensor = 1.0,
    entropy: str | Entropy = "shannon",
    score_scale: ScoreScale = 1.0,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    options: Any = None,
    kernel: str = "auto",
    costs: Tensor | None = None,
) -> Tensor:
    """Compute `conv_fy_loss(linear(input, linear_weight, linear_bias), target)` in chunks of rows.

    It replaces `torch.nn.functional.linear_cross_entropy`, and never holds all the scores. `input`
    may have any batch axes, such as (batch, tokens, features). `options` may be torch's
    `LinearCrossEntropyOptions`, whose `batch_chunk_size` replaces the sixteenth of the rows that a
    chunk takes by default. With `softcap` the scores are `softcap * tanh(scores / softcap)`.

    >>> linear_conv_fy_loss(torch.ones(2, 4), torch.zeros(3, 4), torch.tensor([0, -100]))
    tensor(1.7653)
    """
    check_options(reduction, label_smoothing)
    _check_softcap(softcap)
    _check_task(task)
    if not input.is_meta and torch.is_autocast_enabled(input.device.type):
        input, linear_weight, linear_bias = _autocast(input, linear_weight, linear_bias)
    _check_layer(input, linear_weight, linear_bias)
    batch, outputs = input.shape[:-1], linear_weight.shape[:-1]
    ignored = -100 if ignore_index is None else ignore_index
    if is_sharded(input):
        shared: dict[str, Any] = {"strength": strength, "entropy": entropy, "weight": weight}
        shared |= {"reduction": reduction, "ignore_index": ignored, "kernel": kernel}
        shared |= {"label_smoothing": label_smoothing, "costs": costs, "dim": len(batch)}
        shared |= {"score_scale": score_scale}
        scores = capped(F.linear(input, linear_weight, linear_bias), softcap)
        return conv_fy_loss(scores, target, task, **shared)

    layout = Layout(len(batch), (*batch, *outputs[1:]), len(outputs) > 1)
    like_scores = input.new_empty(()).expand((*batch, *outputs))
    checked = read_target(
        task, like_scores, layout, target, weight, ignored, label_smoothing, costs
    )
    shape = (outputs[0], math.prod(outputs[1:])) if layout.has_inner_axis else (outputs[0],)
    linear = LinearInputs(
        input.reshape(math.prod(batch), input.shape[-1]),
        linear_weight.reshape(*shape, input.shape[-1]),
        None if linear_bias is None else linear_bias.reshape(shape),
    )
    settings = Settings(task, strength, entropy, kernel, score_scale)
    scoring = ScoreOptions(None if options is None else options.batch_chunk_size, softcap)
    loss = linear_loss_of(settings, linear, checked[1], cast(Reduction, reduction), scoring)
    return layout.from_kernel(loss) if reduction == "none" else loss


class LinearConvFYLoss(torch.nn.Module):
    """A replacement for `torch.nn.LinearCrossEntropyLoss`: a last layer with its `ConvFYLoss`.

    The layer is `linear`, under the same keys as in torch's checkpoints, and the loss is
    `criterion`, whose settings can be read and set here too. The other arguments are those of
    `linear_conv_fy_loss`.

    >>> head = LinearConvFYLoss(16, 1000)
    >>> features = torch.randn(8, 16)
    >>> head(features, torch.randint(1000, (8,))).backward()
    >>> head.predict(features).shape
    torch.Size([8])
    """

    softcap: float | None = None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        task: Task | None = None,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        strength: float | Tensor = 1.0,
        entropy: str | Entropy = "shannon",
        score_scale: ScoreScale = 1.0,
        weight: Tensor | None = None,
        reduction: str = "mean",
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        options: Any = None,
        kernel: str = "auto",
    ) -> None:
        super().__init__()
        _check_task(task)
        _check_softcap(softcap)
        self.outputs, self.options, self.softcap = (num_classes, *out_features), options, softcap
        self.linear = torch.nn.Linear(in_features, math.prod(self.outputs), bias, device, dtype)
        self.criterion = ConvFYLoss(
            task,
            strength=strength,
            entropy=entropy,
            score_scale=score_scale,
            weight=weight,
            ignore_index=-100 if ignore_index is None else ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            dim=-len(self.outputs),
            kernel=kernel,
        )
        self.criterion.task.check_size(num_classes)

    def forward(self, input: Tensor, target: Tensor, costs: Tensor | None = None) -> Tensor:
        """Return the loss of the features `input`."""
        criterion, bias = self.criterion, self.linear.bias
        return linear_conv_fy_loss(
            input,
            self.linear.weight.unflatten(0, self.outputs),
            target,
            criterion.task,
            linear_bias=None if bias is None else bias.unflatten(0, self.outputs),
            strength=criterion.strength,
            entropy=criterion.entropy,
            score_scale=criterion.score_scale,
            weight=criterion.weight,
            reduction=criterion.reduction,
            ignore_index=criterion.ignore_index,
            label_smoothing=criterion.label_smoothing,
            softcap=self.softcap,
            options=self.options,
            kernel=criterion.kernel,
            costs=costs,
        )

    def predict(self, input: Tensor, costs: Tensor | None = None) -> Tensor:
        """Return the decisions for these features, a chunk of rows at a time."""
        with torch.no_grad():
            return self._by_chunks(self.criterion.predict, input, costs)

    def predict_proba(self, input: Tensor, costs: Tensor | None = None) -> Tensor:
        """Return the estimated probabilities for these features."""
        return self._by_chunks(self.criterion.predict_proba, input, costs)

    @property
    def num_classes(self) -> int:
        """The number of classes."""
        return self.outputs[0]

    @property
    def out_features(self) -> tuple[int, ...]:
        """The axes of the scores that follow the classes."""
        return self.outputs[1:]

    def __getattr__(self, name: str) -> Any:
        if name in _CRITERION_SETTINGS:
            return getattr(self.criterion, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _CRITERION_SETTINGS:
            setattr(self.criterion, name, value)
        else:
            super().__setattr__(name, value)

    def _by_chunks(
        self, predict: Callable[..., Tensor], input: Tensor, costs: Tensor | None
    ) -> Tensor:
        def whole(input: Tensor, costs: Tensor | None) -> Tensor:
            return predict(
                capped(self.linear(input), self.softcap).unflatten(-1, self.outputs), costs
            )

        # A traced program cannot loop over its batch, and a derivative needs all the scores anyway.
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if is_traced or is_sharded(input) or TORCH.is_differentiated(input, *self.parameters()):
            return whole(input, costs)
        batch, rows = input.shape[:-1], math.prod(input.shape[:-1])
        chunk_rows = getattr(self.options, "batch_chunk_size", None)
        chunk_rows = chunk_rows or rows_in_a_chunk(rows, math.prod(self.outputs), input.is_cuda)
        # Costs of the wrong shape get their error from the call on the whole.
        if rows <= chunk_rows or (costs is not None and costs.shape[: len(batch)] != batch):
            return whole(input, costs)
        input, result = input.reshape(rows, -1), None
        costs = None if costs is None else costs.reshape(rows, *costs.shape[len(batch) :])
        for start in range(0, rows, chunk_rows):
            these = slice(start, start + chunk_rows)
            part = whole(input[these], None if costs is None else costs[these])
            result = part.new_empty((rows, *part.shape[1:])) if result is None else result
            result[these] = part
        assert result is not None
        return result.unflatten(0, batch)

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if self.softcap is not None:
            state[prefix + "softcap"] = torch.tensor(self.softcap, dtype=torch.float64)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        if prefix + "softcap" in state:
            self.softcap = float(state.pop(prefix + "softcap"))
        if prefix + "weight" in state:  # where torch's module keeps the class weights
            state[prefix + "criterion.weight"] = state.pop(prefix + "weight")
        super()._load_from_state_dict(state, prefix, *rest)


def _check_task(task: Task | None) -> None:
    if isinstance(task, Task) and not isinstance(task, SingleLabelTask):
        raise ValueError(f"the linear loss needs a task with one class in each row, got {task}")


def _check_softcap(softcap: float | None) -> None:
    # `positive_number` cannot be traced once torch.compile has made the cap symbolic.
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be None or a number above 0, got {softcap}")


def _autocast(*tensors: Any) -> list[Any]:
    """Cast as autocast does for `linear`."""
    dtype = torch.get_autocast_dtype(tensors[0].device.type)
    return [it if it is None or it.dtype == torch.float64 else it.to(dtype) for it in tensors]


def _check_layer(input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if not input.ndim or weight.ndim < 2 or weight.shape[-1] != input.shape[-1]:
        raise ValueError(
            "input must have shape (..., features) and linear_weight (classes, ..., features), "
            f"got {tuple(input.shape)} and {tuple(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:-1]:
        raise ValueError(
            f"linear_bias must have shape {tuple(weight.shape[:-1])}, got {tuple(bias.shape)}"
        )
    types = [it.dtype for it in (input, weight, bias) if it is not None]
    if not input.is_floating_point() or any(dtype != input.dtype for dtype in types):
        raise TypeError(f"input and the layer must have one floating-point type, got {types}")
