"""What a task or an entropy of your own needs to take NumPy, torch and JAX arrays alike."""

from convfy._arrays import namespace
from convfy._arrays.types import Array

__all__ = ["Array", "namespace"]
