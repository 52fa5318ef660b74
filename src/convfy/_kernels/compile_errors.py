"""Falling back to the array code, with one warning, where Numba cannot compile a kernel."""

import warnings
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

_causes: list[str] = []


def unless_it_fails(compile: Callable[[], Result]) -> Result | None:
    """Return what `compile` does, or None if this or any earlier compilation has failed."""
    if _causes:
        return None
    try:
        return compile()
    except Exception as error:  # Numba and LLVM have errors of many kinds
        _causes.append(f"{type(error).__name__}: {error!s:.1500}")
    warnings.warn(
        "convfy could not compile its CPU kernels, and runs slower array code with the same "
        f"results. The cause was {_causes[0]}",
        RuntimeWarning,
        stacklevel=2,
    )
    return None
