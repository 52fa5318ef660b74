"""Running every method on one cell, for each seed."""

import time
import warnings
from collections import defaultdict

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from benchmarks.study.heads.cells import AT_0, FINE_TUNINGS, SEEDS
from benchmarks.study.heads.data import load, read_table
from benchmarks.study.heads.fine_tuning import fit_encoder, steps_for
from benchmarks.study.heads.linear import fit_linear
from benchmarks.study.heads.network import fit_heads
from convfy.tasks import SingleLabelTask


def measure(folder, cell):
    """Return the cell's record: for each method, its figures over all seeds and test rows."""
    torch.set_num_threads(1)
    losses, strengths, seconds = defaultdict(list), defaultdict(list), defaultdict(list)
    for seed in SEEDS:
        split, start = load(folder, cell, seed), time.process_time()
        with threadpool_limits(1), warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            for name, decisions, strength in _methods(folder, cell, split, seed):
                losses[name].append(split.losses(decisions, split.y_test))
                strengths[name].append(strength)
                seconds[name].append(-start + (start := time.process_time()))
    methods = {}
    for name, rows in losses.items():
        change = np.subtract(rows, losses[AT_0])
        # The test rows and the seeds, which redraw the training rows too, each add their variance.
        variance = sum(change.mean(axis).var(ddof=1) / change.shape[1 - axis] for axis in (0, 1))
        figures = {"loss": np.mean(rows), "error": variance**0.5}
        figures |= {"strength": np.mean(strengths[name]), "seconds": np.mean(seconds[name])}
        methods[name] = {key: float(f"{value:.5g}") for key, value in figures.items()}
    return cell._asdict() | {"rows": len(split.y_test), "methods": methods}


def _methods(folder, cell, split, seed):
    if cell.model in FINE_TUNINGS:
        return fit_encoder(read_table(folder, cell).text.tolist(), steps_for(cell), split, seed)
    if cell.model == "linear" and isinstance(split.task, SingleLabelTask):
        return fit_linear(split, seed)
    return fit_heads(split, seed, cell.model == "linear")
