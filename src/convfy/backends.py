"""What a task or an entropy of your own needs to take NumPy, torch and JAX arrays alike."""

from convfy._arrays import Array, namespace

__all__ = ["Array", "namespace"]
