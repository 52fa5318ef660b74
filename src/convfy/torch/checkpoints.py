"""What a checkpoint keeps of a loss, since a model's scores mean nothing under another one.

It is one tensor of bytes, which every checkpoint format takes and no change of type rounds: a line
of JSON that describes the task and the entropy, then the strength and any costs as float64.
"""

import dataclasses
import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convfy import entropies, tasks
from convfy.loss import ConvFY
from convfy.tasks import CostMatrix
from convfy.tasks.cost_matrix import cost_matrix_from_bytes

_NUMBERS = np.dtype("<f8")


def packed(loss: ConvFY) -> Tensor:
    """Return the bytes that stand for `loss`."""
    costs = loss.task.costs if isinstance(loss.task, CostMatrix) else ()
    numbers = np.append(loss.strength, costs).astype(_NUMBERS)
    content = bytearray(_description(loss) + b"\n" + numbers.tobytes())
    return torch.from_numpy(np.frombuffer(content, np.uint8))


def unpacked(state: Tensor, loss: ConvFY) -> ConvFY:
    """Return `loss` with the strength and costs of `state`. Any other difference is refused."""
    # Tools that average checkpoints hand the same numbers back as floats.
    state = state.round() if state.is_floating_point() else state
    stored, _, rest = state.to("cpu", torch.uint8).numpy().tobytes().partition(b"\n")
    if stored != _description(loss):
        raise ValueError(
            f"the checkpoint was trained for {stored.decode(errors='replace'):.300}, but this loss "
            f"is {_description(loss).decode()}. Build the same loss; or, to train on with this "
            "one, leave out the checkpoint's key '_extra_state' and pass strict=False"
        )
    numbers, task = np.frombuffer(rest, _NUMBERS), loss.task
    if isinstance(task, CostMatrix) and not np.array_equal(numbers[1:], task.costs.ravel()):
        task = CostMatrix(numbers[1:].reshape(task.costs.shape), task.classes, task.decisions)
    return ConvFY(task, numbers[0], loss.entropy)


def allow_in_checkpoints() -> None:
    """Let `torch.load`, with its default of `weights_only=True`, open the built-in settings."""
    values = [getattr(module, name) for module in (tasks, entropies) for name in module.__all__]
    kinds: list[Any] = [value for value in values if dataclasses.is_dataclass(value)]
    torch.serialization.add_safe_globals([*kinds, ConvFY, cost_matrix_from_bytes])


def _description(loss: ConvFY) -> bytes:
    parts = {"task": _settings(loss.task), "entropy": _settings(loss.entropy)}
    return json.dumps(parts, default=lambda value: type(value).__name__).encode()


def _settings(value: Any) -> list[Any]:
    if isinstance(value, CostMatrix):
        return ["CostMatrix", {"shape": value.costs.shape}]
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    # Stating the number of classes changes no loss.
    names = [field.name for field in fields if field.name != "n_classes"]
    return [type(value).__name__, {name: getattr(value, name) for name in names}]
