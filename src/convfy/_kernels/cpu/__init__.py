"""Numba kernels. `driver` takes the rows a tile at a time through the stages of a task."""
