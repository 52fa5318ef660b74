"""The layer inside an attached model: its record, its warm-up, and the check that it trains.

A step of the warm-up is a step of any torch optimizer after a gradient has passed the layer. So
accumulation and recomputation count once, and all processes count alike.
"""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from convfy._checks import whole_number
from convfy._problem import ScoreScale, scale_at
from convfy._serialization import UnregisteredError, deserialize, serialize
from convfy.loss import ConvFY
from convfy.tasks import Task
from convfy.torch import _checkpoints as checkpoints
from convfy.torch._modules import BuffersAndExtraState
from convfy.torch._ops.inference import infer, is_exporting
from convfy.torch._ops.settings import Settings
from convfy.torch._trainer import mark_as_logits

LAYER_NAME = "layer_that_convfy_restore_adds"
"""The attribute of an attached model, which checkpoints have in a key."""

_FORMAT = 2
_warmups: weakref.WeakSet["Warmup"] = weakref.WeakSet()


class Warmup:
    """The settings of a layer, and how far it has come towards them.

    `record` says the same in JSON's types. The model's config holds that very dict.
    """

    def __new__(cls, *_: object) -> Self:
        # Here and not in `__init__`, since copies and pickles must be counted too.
        _count_optimizer_steps()
        _warmups.add(warmup := super().__new__(cls))
        return warmup

    def __init__(self, loss: ConvFY, length: int = 0, step: int = 0) -> None:
        self.record: dict[str, Any] = {}
        self.has_gradient = False
        """Whether a gradient has passed the layer since the last step."""
        self.is_bypassed = False
        """Whether a compiled graph has run the backbone for training, and no layer after it."""
        self.reset(loss, length, step)

    @classmethod
    def from_record(cls, record: Any) -> Self:
        """Read a config's entry. Format 1 has neither a scale nor a warm-up."""
        try:
            if record["format"] <= _FORMAT:
                if record["format"] == 1:
                    record = record | {"score_scale": 1.0, "warmup_steps": 0, "step": 0}
                if not isinstance(task := deserialize(record["task"]), Task):
                    raise TypeError(f"{task!r:.100} is no task")
                loss = ConvFY(task, record["strength"], score_scale=record["score_scale"])
                return cls(loss, record["warmup_steps"], record["step"])
        except UnregisteredError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(
                f"the entry 'convfy' of the model's config is damaged ({error!r}): {record!r:.300}"
            ) from error
        raise ValueError(f"the layer is recorded in format {record['format']}: upgrade convfy")

    def reset(self, loss: ConvFY, length: int = 0, step: int = 0) -> None:
        """Aim at `loss`, which is reached after `length` steps."""
        self.loss, self.length = loss, whole_number("warmup_steps", length, 0)
        self.record.update(format=_FORMAT, task=serialize(loss.task), strength=loss.strength)
        self.record.update(score_scale=loss.score_scale, warmup_steps=self.length)
        self.go_to(whole_number("step", step, 0))

    def go_to(self, step: int) -> None:
        """Set the strength and the scale of this step. Numbers rise in a line from 0 and from 1."""
        self.step = self.record["step"] = min(step, self.length)
        share, scale = self.step / self.length if self.length else 1.0, self.loss.score_scale
        self.strength = share * self.loss.strength
        self.score_scale = scale if scale == "auto" or share == 1 else 1 + share * (scale - 1)

    @property
    def changes_nothing(self) -> bool:
        return self.strength == 0 and self.score_scale in (1, "auto")

    def is_at(self, other: "Warmup") -> bool:
        """Tell whether both have reached the same loss."""
        is_equal = (self.strength, self.score_scale) == (other.strength, other.score_scale)
        return is_equal and self.loss.task == other.loss.task

    def advance(self) -> None:
        """Follow an optimizer's step, which may have been for another model."""
        is_bypassed, self.is_bypassed = self.is_bypassed, False
        if is_bypassed:
            self.check_gradient()
        if self.has_gradient:
            self.has_gradient = False
            self.go_to(self.step + 1)

    def note_gradient(self) -> None:
        self.has_gradient = True

    def check_gradient(self) -> None:
        if not self.has_gradient:
            raise RuntimeError(
                "this model has convfy's layer, but the loss did not go through it. That happens "
                "with a fused loss, as in TRL or with use_liger_kernel=True, with prefix tuning of "
                "an encoder, and with a loss of hidden states alone. Compute the loss from the "
                "model's logits: for TRL's SFTTrainer, pass compute_loss_func="
                "convfy.torch.trainer_loss(strength=0, shift_labels=True)"
            )


@cache
def _count_optimizer_steps() -> None:
    def advance(*_: object) -> None:
        for warmup in _warmups:
            warmup.advance()

    register_optimizer_step_post_hook(torch.compiler.disable(advance))  # type: ignore[no-untyped-call]


def _on_gradient(tensor: Tensor, callback: Callable[[], None]) -> None:
    """Call back when a backward pass next reaches `tensor`."""

    def hook(gradient: Tensor) -> None:
        handle.remove()  # a parameter would keep it for good
        callback()

    handle = tensor.register_hook(hook)  # type: ignore[no-untyped-call]


class AttachedLayer(torch.nn.Module):
    """`ConvFYLayer`, with the settings that its warm-up has reached."""

    def __init__(self, warmup: Warmup) -> None:
        super().__init__()
        self._buffers = BuffersAndExtraState(self)
        self.warmup = warmup
        self.without_adapter = Warmup(ConvFY(warmup.loss.task, 0))
        """The settings that the model had before it got a PEFT adapter."""
        self.takes_unrecorded_adapter = True
        self.n_generating, self.has_generated = 0, False

    @property
    def task(self) -> Task:
        return self.warmup.loss.task

    @property
    def strength(self) -> float:
        return self.warmup.strength

    @property
    def score_scale(self) -> ScoreScale:
        return self.warmup.score_scale

    def extra_repr(self) -> str:
        return f"{self.task!r}, strength={self.strength}, score_scale={self.score_scale!r}"

    def forward(self, scores: Tensor, dim: int, is_adapter_off: bool = False) -> Tensor:
        """Return the logits for scores with their classes on the axis `dim`."""
        warmup = self.without_adapter if is_adapter_off else self.warmup
        strength, scale = warmup.strength, warmup.score_scale
        self.warmup.is_bypassed = False
        if self.n_generating and not self.has_generated:
            self.has_generated = True
        if warmup.changes_nothing:
            logits = scores.view_as(scores)
        else:
            settings = Settings(warmup.loss.task, strength, "shannon", "auto", scale)
            logits = infer("logits", settings, scores, dim, None)
            if self.n_generating:
                top_scores = scores.amax(-1, keepdim=True).to(logits.dtype)
                logits = _at_level(logits, top_scores * scale_at(strength, scale))
        if not torch.compiler.is_compiling():
            mark_as_logits(logits)
            if logits.requires_grad:
                _on_gradient(logits, self.warmup.note_gradient)
        elif logits.requires_grad and not is_exporting():  # a compiled graph takes no such hook
            self.warmup.note_gradient()
        return logits

    def watch_backbone(self, heads: list[torch.nn.Module], *call: Any) -> None:
        """A forward hook, which makes a backward pass raise if it has not come through the layer.

        Trainers that replace the model's loss still call its backbone.
        """
        if is_exporting() or not torch.is_grad_enabled():
            return
        outputs = call[-1]
        states = outputs if isinstance(outputs, Tensor) else outputs[0]
        if torch.compiler.is_compiling():
            self.warmup.is_bypassed = states.requires_grad
        elif states.requires_grad:
            _on_gradient(states, self.warmup.check_gradient)
        elif trained := [it for head in heads for it in head.parameters() if it.requires_grad]:
            _on_gradient(trained[0], self.warmup.check_gradient)

    def get_extra_state(self) -> Tensor:
        warmup = self.warmup
        return checkpoints.packed(
            warmup.loss, [warmup.length, warmup.step] if warmup.length else []
        )

    def set_extra_state(self, state: Tensor) -> None:
        loss, numbers = checkpoints.unpacked(state, self.warmup.loss)
        self.warmup.reset(loss, *numbers)


def _at_level(logits: Tensor, level: Tensor) -> Tensor:
    """Shift logits so that the top one is at `level`, on which a repetition penalty depends.

    Adding the level would round the best logits together, so the others are held just below it.
    """
    top, best = logits.max(-1, keepdim=True)
    just_below = level.nextafter(torch.full_like(level, -torch.inf))
    return (logits - top + level).minimum(just_below).scatter(-1, best, level)
