"""Every use of a name that torch does not promise to keep. None is looked up on import."""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_transformed() -> bool:
    """Tell whether `torch.func` or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_vmapped(tensor: Tensor) -> bool:
    """Tell whether `torch.vmap` has hidden a batch axis of `tensor`."""
    return torch.func.debug_unwrap(tensor).ndim > tensor.ndim


def is_batched_gradient(tensor: Tensor) -> bool:
    """Tell whether autograd's `is_grads_batched` has hidden a batch axis of `tensor`."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def forward_mode() -> AbstractContextManager[Any]:
    """Return a context in which forward-mode differentiation is on."""
    context: AbstractContextManager[Any] = forward_ad._set_fwd_grad_enabled(True)
    return context


def openmp_team() -> int:
    """Return the address of `GOMP_parallel` in torch's OpenMP runtime, or 0 if it has none."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return ctypes.cast(parallel, ctypes.c_void_p).value or 0 if parallel else 0


@cache
def add_onnx_translation(operator: Any, translate: Callable[..., tuple[list[Any], Any]]) -> None:
    """Have `torch.onnx.export` write the nodes that `translate` returns with their result.

    Its public ways in are an argument of the user's call, or a registry that is read before any
    model runs. Filling that when convfy is imported would load the exporter into every program.
    """
    from torch.onnx._internal.exporter import _core, _dispatching

    def record(*arguments: Any) -> Any:
        nodes, result = translate(*arguments)
        assert _core.current_tracer is not None
        _core.current_tracer.nodes += nodes
        return result

    usual = _dispatching.dispatch
    _dispatching.dispatch = lambda node, registry: (
        (record, "") if node.target is operator else usual(node, registry)
    )
