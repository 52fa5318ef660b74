"""Compiled accelerators for the array code in `convfy.solvers`, which they are tested against."""

import warnings
from functools import cache
from importlib import import_module

import numpy as np

_failures: list[str] = []


@cache
def compiles(module: str, itemsize: int) -> bool:
    """Compile a kernel for floats of `itemsize` bytes. The first kernel that cannot, warns."""
    try:
        import_module(f"convfy.kernels.{module}")._compiled(np.dtype(f"f{itemsize}"))
    except Exception as error:  # Numba and LLVM have errors of many kinds
        _failures.append(module)
        if len(_failures) == 1:
            warnings.warn(
                f"convfy could not compile its CPU kernel, and runs slower array code with the "
                f"same results. The cause was {type(error).__name__}: {error!s:.300}",
                RuntimeWarning,
                stacklevel=2,
            )
        return False
    return True
