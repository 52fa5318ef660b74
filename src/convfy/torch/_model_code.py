"""What a model's own code says of its loss. Running it to find out could change the model."""

import inspect
from typing import Any

import torch

LAYER_NAME = "layer_that_convfy_restore_adds"
"""The attribute of an attached model. `from_pretrained` shows it among the unexpected keys."""


def unwrapped(model: Any) -> Any:
    """Return the model inside any wrappers of PEFT, the compiler or data parallelism."""
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    if "_orig_mod" in getattr(model, "_modules", ()):
        return unwrapped(model._modules["_orig_mod"])
    return unwrapped(model.get_base_model()) if hasattr(model, "get_base_model") else model


def names_in_forward(model: torch.nn.Module) -> set[str]:
    """Return the names that the module's `forward`, and those that it overrides, mention."""
    names: set[str] = set()
    for kind in type(model).__mro__:
        if code := getattr(inspect.unwrap(vars(kind).get("forward", len)), "__code__", None):
            keywords = [word for it in code.co_consts if isinstance(it, tuple) for word in it]
            names.update(code.co_names, code.co_varnames, map(str, keywords))
    return names


def is_known_to_shift(model: Any) -> bool:
    """Tell whether the model leaves its loss to the library's, which predicts the next label."""
    names = names_in_forward(model)
    if "loss_function" not in names or "shift_labels" in names:
        return False
    return getattr(model.loss_function, "__name__", "") == "ForCausalLMLoss"
