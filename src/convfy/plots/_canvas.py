"""What all figures share."""

from pathlib import Path
from typing import Any

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure


def panels(count: int = 1, **options: Any) -> tuple[Figure, Any]:
    """Return a figure and its axes: one, or a row of `count`."""
    figure = Figure(figsize=(1.5 + 4 * count, 4), layout="constrained")
    made = figure.subplots(1, count, **options)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, made


def check_target(path: Path) -> None:
    """Raise ValueError if no figure can be saved as `path`."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path} needs the ending of an image, such as .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise ValueError(f"there is no folder {path.parent}")
