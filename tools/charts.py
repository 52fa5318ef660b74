"""The figures that open the evidence pages. Each draws a table of its page."""

import re

import numpy as np
import pandas as pd
from matplotlib.ticker import NullLocator

from convfy.plots._canvas import panels
from tools.pages import tables_in

BLUE, ORANGE, GREYS = "C0", "C1", ("0.45", "0.65", "0.82")


def read_table(page, name):
    """Return a table's cells as text, with the rows named by the first column."""
    head, _, *rows = (
        [cell.strip(" *") for cell in line.split("|")[1:-1]]
        for line in tables_in(page)[name].splitlines()
    )
    return pd.DataFrame(rows, columns=head).set_index(head[0])


def select(table, rows, columns, place=0):
    """Return one number of each chosen cell. `rows` and `columns` map names to their new ones."""
    cells = table.loc[list(rows), list(columns)].rename(index=rows, columns=columns)
    return cells.map(lambda cell: float(re.findall(r"\d+\.?\d*", cell)[place]))


def bars(table, label, colours):
    """Draw ratios as bars that start at 1, with a group for each row."""
    figure, axes = panels()
    figure.set_size_inches(7.5, 1.4 + 0.2 * table.size + 0.12 * len(table))
    width = 0.8 / table.shape[1]
    for place, (name, colour) in enumerate(zip(table, colours, strict=True)):
        positions = np.arange(len(table)) - 0.4 + (place + 0.5) * width
        drawn = axes.barh(positions, table[name] - 1, width, left=1, color=colour, label=name)
        axes.bar_label(drawn, [f"{it:g}" for it in table[name].round(2)], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(table)), table.index)
    axes.invert_yaxis()
    axes.use_sticky_edges = False
    axes.margins(x=0.1, y=0.02)
    axes.set_xlabel(label)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def time_bars(table, colours):
    figure = bars(table, "time, over cross-entropy's (lower is better)", colours)
    [axes], ticks = figure.axes, [0.5, 1, 2, 5, 10]
    axes.set_xscale("log")
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    return figure


def decisions():
    table = read_table("decisions.md", "habits")
    habits = {
        "balanced": "balanced class weights",
        "undersampled": "undersampled inside fit",
        "frozen": "undersampled, fitted already",
    }
    row = {"bank_marketing_costs, linear": "ratio"}
    methods = "the model's own probabilities", "DecisionClassifier"
    ratios = {name: select(table, row, habits, place).iloc[0] for place, name in enumerate(methods)}
    label = "cost on bank marketing, over the plain model's (lower is better)"
    return bars(pd.DataFrame(ratios), label, [ORANGE, BLUE])


def tables():
    rows = {
        "published costs": "published costs",
        "random costs": "random costs",
        "reject": "may reject",
        "F1": "F1 of label sets",
        "ordinal": "ordinal error",
        "top-3": "top-3",
        "Hamming": "Hamming loss",
        "0-1": "accuracy",
        "0-1, noisy": "accuracy, random wrong labels",
    }
    columns = {"argmax": "decided", "convfy over the blend at 0": "training with the loss"}
    ratios = select(read_table("results.md", "summary"), rows, columns)
    ratios.insert(0, "deciding better", 1 / ratios.pop("decided"))
    return bars(ratios, "test loss after the step, over that before it", [ORANGE, BLUE])


def wrong_labels():
    rows = {
        "noise: by class": "30% moved to the next class",
        "noise: uniform": "40% redrawn at random",
        "noise: people": "people's own mistakes",
        "clean": "clean labels",
    }
    columns = {
        "convfy": "convfy",
        "generalised": "generalised cross-entropy",
        "sparsemax": "sparsemax",
        "smoothing": "label smoothing",
    }
    ratios = select(read_table("noisy-labels.md", "summary"), rows, columns)
    return bars(ratios, "test loss, over cross-entropy's (lower is better)", [BLUE, *GREYS])


def fine_tuning():
    columns = {
        "attach at 4": "attach at strength 4",
        "best scale": "cross-entropy, scaled scores",
        "generalised": "generalised cross-entropy",
        "smoothing": "label smoothing",
    }
    parts = [
        select(
            read_table("fine-tuning.md", run),
            {
                "ratio, clean": f"{run} run, clean labels",
                "ratio, by class": f"{run} run, wrong labels",
            },
            columns,
        )
        for run in ("short", "long")
    ]
    label = "test loss, over the plain model's (lower is better)"
    return bars(pd.concat(parts), label, [BLUE, *GREYS])


def speed():
    rows = {
        "0-1, random shapes": "accuracy",
        "two classes, a matrix": "costs, 2 classes",
        "rejection, top-k, ordinal, Hamming, precision, NDCG": "reject, top-k, ordinal and others",
        "JAX, 0-1": "accuracy, in JAX",
        "random matrix, 10 classes": "costs, 10 classes",
        "random matrix, 100 classes": "costs, 100 classes",
        "hierarchy of 1,000 to 10,000 classes, on normal scores times 2": "a large hierarchy",
        "F-beta": "F-beta",
    }
    columns = {"AVX-512": "AVX-512", "AVX2": "AVX2"}
    return time_bars(select(read_table("speed.md", "calls"), rows, columns), [BLUE, GREYS[1]])


def gpu_speed():
    columns = {"scale 0.1": "small scores, as early in training", "scale 3": "large scores"}
    wide = {"4,096 x 128,256": "accuracy, 128,256 classes", "8,192 x 50,257": "accuracy, 50,257"}
    others = {
        "rejection, 12,000 x 21,843 in bfloat16": "reject, 21,843",
        "top-5, the same": "top-5, 21,843",
        "ordinal, the same": "ordinal, 21,843",
        "a random matrix, 256 x 100": "costs, 100",
    }
    parts = [
        select(read_table("gpu-speed.md", name), rows, columns)
        for name, rows in (("wide", wide), ("others", others))
    ]
    return time_bars(pd.concat(parts), [GREYS[1], BLUE])


CHARTS = decisions, tables, wrong_labels, fine_tuning, speed, gpu_speed
