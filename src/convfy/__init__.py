"""Convolutional Fenchel-Young losses: train for the discrete loss that a model is judged by."""

import sys

from convfy import domains, entropies, tasks
from convfy._moved import MovedModules
from convfy.errors import ConvergenceError
from convfy.loss import ConvFY, Regret, Solution

__version__ = "0.2.0"
__all__ = ["ConvFY", "ConvergenceError", "Regret", "Solution", "domains", "entropies", "tasks"]

sys.meta_path.insert(0, MovedModules())
