"""Falling back to the array code, with a warning, where a kernel does not work."""

import warnings
from collections.abc import Callable, Hashable
from typing import TypeVar

Result = TypeVar("Result")

_failed_kernels: set[Hashable] = set()
_reported_causes: set[str] = set()


def unless_it_fails(kernel: Hashable, prepare: Callable[[], Result]) -> Result | None:
    """Return what `prepare` does, or None if it raises now or once did for this `kernel`.

    Other kernels are still tried. Those that fail for the same cause share one warning.
    """
    if kernel in _failed_kernels:
        return None
    try:
        return prepare()
    except Exception as error:  # compilers have errors of many kinds
        _failed_kernels.add(kernel)
        cause = f"{type(error).__name__}: {error!s:.1500}"
    if cause not in _reported_causes:
        _reported_causes.add(cause)
        warnings.warn(
            "convfy could not compile or confirm a kernel, and runs slower array code in its "
            f"place. The cause was {cause}",
            RuntimeWarning,
            stacklevel=2,
        )
    return None
