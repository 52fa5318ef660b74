"""Compiled accelerators for the array code in `convfy.solvers`, which they are tested against."""
