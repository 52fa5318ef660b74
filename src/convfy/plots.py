"""Figures. They need Matplotlib: `pip install ".[plots]"`."""

from pathlib import Path

import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from convfy.compare import Comparison

__all__ = ["loss_against_strength"]


def check_target(path: Path) -> None:
    """Raise ValueError if no figure can be saved as `path`."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path} needs the ending of an image, such as .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise ValueError(f"there is no folder {path.parent}")


def loss_against_strength(comparison: Comparison) -> Figure:
    """Plot the task's loss at each strength that `compare` tried, for each fold and on average."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(comparison.strengths))
    folds = axes.plot(places, comparison.validation.T, color="0.75", linewidth=1)
    (mean,) = axes.plot(places, comparison.validation.mean(axis=0), "o-", linewidth=2)
    axes.legend([mean, folds[0]], ["mean", "each fold"], frameon=False)
    axes.set_xticks(places, [f"{strength:g}" for strength in comparison.strengths])
    axes.set_xlabel("strength (0 is cross-entropy with the Bayes decision)")
    axes.set_ylabel("task loss while tuning")
    axes.set_title(f"{comparison.label}: {comparison.model} model", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    return figure
