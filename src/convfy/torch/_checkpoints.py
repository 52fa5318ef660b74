"""What a checkpoint keeps of a loss, since a model's scores mean nothing under another one.

It is one tensor of bytes, which every checkpoint format takes and no change of type rounds: a line
of JSON that describes the task and the entropy, then numbers as float64. Those are the strength,
any costs, and unless it is 1 the score scale, with 0 for "auto". An attached layer adds its
warm-up.

The line is [task, entropy, digests]. The first two are a summary, without a matrix's names or the
values that JSON has no type for. One digest stands for the full description, and the other checks
the numbers. Older checkpoints have the line {"task": ..., "entropy": ...}, of the same length:
distributed checkpoints and accelerate refuse a tensor of another size.
"""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convfy import entropies, tasks
from convfy._moved import MOVED
from convfy._serialization import describe, fields_of, settings_of
from convfy.loss import ConvFY
from convfy.tasks._single_label import cost_matrix_from_bytes

_NUMBERS = np.dtype("<f8")
# Together these fill the room that the keys "task" and "entropy" took.
_DESCRIPTION_DIGITS, _NUMBERS_DIGITS = 8, 7
_WAY_OUT = "leave out the checkpoint's key '_extra_state' and pass strict=False"


def packed(loss: ConvFY, warmup: Sequence[int] = ()) -> Tensor:
    """Return the bytes that stand for `loss`, and for the numbers of any warm-up."""
    costs = loss.task._checkpoint_costs()
    values = np.append(loss.strength, () if costs is None else costs)
    if warmup or loss.score_scale != 1:
        values = np.append(values, [0 if loss.score_scale == "auto" else loss.score_scale, *warmup])
    summary, numbers = _summary(loss), values.astype(_NUMBERS).tobytes()
    digests = _digest(_description(loss)) + _checksum(summary, numbers)
    content = bytearray(json.dumps([*summary, digests]).encode() + b"\n" + numbers)
    return torch.from_numpy(np.frombuffer(content, np.uint8))


def unpacked(state: Tensor, loss: ConvFY) -> tuple[ConvFY, list[int]]:
    """Return `loss` with the numbers of `state`, and any warm-up. Other differences are refused."""
    try:
        summary, digest, numbers = _read(state)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"the checkpoint's '_extra_state' is cut or damaged, or an average of different "
            f"settings ({error}). To load the rest, {_WAY_OUT}"
        ) from error
    _check_same_loss(summary, digest, loss)
    task, costs = loss.task, loss.task._checkpoint_costs()
    end = 1 + (0 if costs is None else costs.size)
    if len(numbers) < end or (len(numbers) > end and digest is None):
        raise ValueError(f"the checkpoint's '_extra_state' is cut: it has {len(numbers)} numbers")
    if costs is not None and not np.array_equal(numbers[1:end], costs.flat):
        task = task._replaced(costs=numbers[1:end].reshape(costs.shape))
    scale, *warmup = numbers[end:].tolist() or [1.0]
    loss = ConvFY(task, numbers[0], loss.entropy, score_scale=scale or "auto")
    return loss, list(map(int, warmup))


def allow_in_checkpoints() -> None:
    """Let `torch.load`, with its default of `weights_only=True`, open the built-in settings."""
    values = [getattr(module, name) for module in (tasks, entropies) for name in module.__all__]
    kinds: list[Any] = [value for value in values if dataclasses.is_dataclass(value)]
    kinds += [ConvFY, cost_matrix_from_bytes]
    by_old_name = [
        (kind, f"{old}.{kind.__name__}")
        for kind in kinds
        for old, new in MOVED.items()
        if new == kind.__module__
    ]
    torch.serialization.add_safe_globals([*kinds, *by_old_name])


def _read(state: Tensor) -> tuple[list[Any], str | None, np.ndarray]:
    """Return a checkpoint's summary, any digest of its description, and its numbers."""
    # Tools that average checkpoints hand the same numbers back as floats.
    state = state.round() if state.is_floating_point() else state
    line, _, numbers = state.to("cpu", torch.uint8).numpy().tobytes().partition(b"\n")
    stored = json.loads(line)
    if isinstance(stored, dict):
        return [stored["task"], stored["entropy"]], None, np.frombuffer(numbers, _NUMBERS)
    *summary, digests = stored
    if digests[_DESCRIPTION_DIGITS:] != _checksum(summary, numbers):
        raise ValueError("its checksum differs")
    return summary, digests[:_DESCRIPTION_DIGITS], np.frombuffer(numbers, _NUMBERS)


def _check_same_loss(stored: list[Any], digest: str | None, loss: ConvFY) -> None:
    summary, own_digest = _summary(loss), _digest(_description(loss))
    if digest == own_digest:
        return
    # The summary must do for an older checkpoint, and where either side's matrix has no names.
    unnamed = describe([summary[0], loss.entropy])
    is_unnamed = summary[0][0] == "CostMatrix" and _digest(unnamed) in (digest, own_digest)
    if stored == summary and (digest is None or is_unnamed):
        return
    remark = " with other names, another order of them, or other values"
    raise ValueError(
        f"the checkpoint was trained for {json.dumps(stored):.300}"
        f"{remark if stored == summary else ''}, but this loss is {loss!r:.600}. Build the same "
        f"loss; or, to train on with this one, {_WAY_OUT}"
    )


def _summary(loss: ConvFY) -> list[Any]:
    """Return the task's and the entropy's names and fields, as far as JSON has types for them."""
    parts: list[Any] = [[type(it).__name__, fields_of(it)] for it in (loss.task, loss.entropy)]
    parts[0][1].pop("n_classes", None)  # stating it changes no loss
    if (costs := loss.task._checkpoint_costs()) is not None:
        parts[0] = ["CostMatrix", {"shape": costs.shape}]
    return list(json.loads(json.dumps(parts, skipkeys=True, default=lambda it: type(it).__name__)))


def _description(loss: ConvFY) -> Any:
    """Return the same in full, apart from the costs, which a checkpoint restores."""
    settings = {name: it for name, it in settings_of(loss.task).items() if it is not None}
    settings.pop("n_classes", None)
    if loss.task._checkpoint_costs() is not None:
        settings["shape"] = list(settings.pop("costs").shape)
    return describe([[type(loss.task).__name__, dict(sorted(settings.items()))], loss.entropy])


def _digest(description: list[Any]) -> str:
    text = json.dumps(description, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:_DESCRIPTION_DIGITS]


def _checksum(summary: list[Any], numbers: bytes) -> str:
    return hashlib.sha256(json.dumps(summary).encode() + numbers).hexdigest()[:_NUMBERS_DIGITS]
