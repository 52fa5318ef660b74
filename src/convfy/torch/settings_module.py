"""What the loss and the layer share as modules: their settings, and a checkpoint of those."""

from typing import Any

import torch
from torch import Tensor

from convfy._kernels.table import check_triton
from convfy.entropies import Entropy
from convfy.tasks import CostMatrix, Task
from convfy.torch import checkpoints
from convfy.torch.kernels import Settings

_KEY = "_extra_state"


class _BuffersAndExtraState(dict[str, Any]):
    """accelerate loads each key of a checkpoint into a module's buffers, and knows no extra state.

    So that key can be read and set here, though it is not listed among the buffers.
    """

    def __init__(self, module: "SettingsModule") -> None:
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
    def __init__(
        self,
        task: Task | None,
        strength: float | Tensor,
        entropy: str | Entropy,
        dim: int,
        kernel: str,
    ) -> None:
        super().__init__()
        self._buffers = _BuffersAndExtraState(self)
        loss = Settings(task, strength, entropy, kernel).loss()
        if kernel == "triton":
            check_triton(loss.task, loss.entropy)
        self.task = loss.task
        self.strength = strength if isinstance(strength, Tensor) else loss.strength
        self.entropy = entropy
        self.dim = dim
        self.kernel = kernel

    def extra_repr(self) -> str:
        return f"{self.task!r}, strength={self.strength}, entropy={self.entropy!r}"

    def _settings(self) -> Settings:
        return Settings(self.task, self.strength, self.entropy, self.kernel)

    # Buffers would be rounded by `.half()`, and replaced with empty ones by `from_pretrained`.

    def get_extra_state(self) -> Tensor:
        """Return the strength, the task and the entropy, for `state_dict`."""
        return checkpoints.packed(self._settings().loss())

    def set_extra_state(self, state: Tensor) -> None:
        """Take the strength and any costs of a checkpoint, and refuse another task or entropy."""
        loss = checkpoints.unpacked(state, self._settings().loss())
        self.task = loss.task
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
        task, key = self.task, prefix + "costs"
        if isinstance(task, CostMatrix) and key in state:
            costs = state.pop(key)  # `state` is torch's own copy
            if costs.shape != task.costs.shape:
                raise ValueError(f"{key} has shape {tuple(costs.shape)}, not {task.costs.shape}")
            self.task = checkpoints.with_costs(task, costs.tolist())
            state.setdefault(prefix + _KEY, self.get_extra_state())
        elif not isinstance(task, CostMatrix):
            state.setdefault(prefix + _KEY, self.get_extra_state())
        super()._load_from_state_dict(state, prefix, *rest)
