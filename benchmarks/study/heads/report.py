"""The tables of docs/noisy-labels.md and docs/fine-tuning.md."""

import numpy as np

from benchmarks.study.heads import rivals
from benchmarks.study.heads.cells import (
    AT_0,
    ATTACHED,
    CELLS,
    CONVFY,
    FINE_TUNINGS,
    SCALED,
    SMOOTHED,
    noise_of,
)
from benchmarks.study.report import markdown_table

CLASS_METHODS = CONVFY, SMOOTHED, rivals.SMOOTHING, rivals.GENERALISED, rivals.SPARSEMAX
_OTHER_RIVALS = rivals.SOFTMAX_DEFERRAL, rivals.CONFIDENCES, rivals.LISTWISE, rivals.LAMBDAMART


def ratio(records, method=CONVFY):
    """Return the geometric mean of a method's loss over strength 0's, where it was run."""
    logs = [
        np.log(it[method]["loss"] / it[AT_0]["loss"]) for it in records.values() if method in it
    ]
    return float(np.exp(np.mean(logs))) if logs else np.nan


def groups(records):
    """Return the cells of each row of the summary."""
    noisy = {cell: it for cell, it in records.items() if noise_of(cell) != "clean"}
    found = {"noisy": noisy, "clean": {c: it for c, it in records.items() if c not in noisy}}
    for noise in ("uniform", "by class", "people"):
        found[f"noise: {noise}"] = {c: it for c, it in noisy.items() if noise_of(c) == noise}
    for labels in ("noisy", "clean"):
        for model in ("linear", "network"):
            found[f"{labels}, {model}"] = {
                c: it for c, it in found[labels].items() if c.model == model
            }
    return found


def tables(records):
    """Return each table by its name, as Markdown."""
    records = {cell: records[cell] for cell in CELLS if cell in records}
    records = {cell: it for cell, it in records.items() if cell.model not in FINE_TUNINGS}
    summary = [
        [name, len(group), *(f"{ratio(group, it):.3f}".replace("nan", "") for it in CLASS_METHODS)]
        for name, group in groups(records).items()
    ]
    others = {cell: it for cell, it in records.items() if it.keys() & _OTHER_RIVALS}
    classes = {cell: it for cell, it in records.items() if cell not in others}
    return {
        "summary": markdown_table(["cells", "count", *CLASS_METHODS], summary),
        "classes": _cells(classes, CLASS_METHODS[1:]),
        "others": _cells(others, _OTHER_RIVALS),
    }


def fine_tuning_tables(records):
    return {
        name: _fine_tuned(
            {cell: records[cell] for cell in CELLS if cell in records and cell.model == model}
        )
        for name, model in zip(("long", "short"), FINE_TUNINGS, strict=True)
    }


def _fine_tuned(records):
    methods, rows = (SCALED, rivals.SMOOTHING, rivals.GENERALISED, *ATTACHED), []
    for cell, it in records.items():
        figures = (f"{it[name]['loss']:.4f} ± {it[name]['error']:.4f}" for name in methods)
        rows.append([cell.task, cell.data, f"{it[AT_0]['loss']:.4f}", *figures])
    for noise in ("clean", "by class", ""):
        group = {cell: it for cell, it in records.items() if cell.task.endswith(noise)}
        if group:
            ratios = (f"{ratio(group, name):.2f}" for name in methods)
            rows.append([f"**ratio, {noise or 'all'}**", "", "1", *ratios])
    return markdown_table(["task, labels", "data", "plain", *methods], rows)


def _cells(records, others):
    rows = []
    for cell, it in records.items():
        plain, ours = it[AT_0], it[CONVFY]
        change = f"{ours['loss'] - plain['loss']:+.4f} ± {ours['error']:.4f}"
        losses = (f"{it[name]['loss']:.4f}" if name in it else "" for name in others)
        rows.append(
            [
                *cell,
                f"{plain['loss']:.4f}",
                f"{ours['loss']:.4f}",
                change,
                f"{ours['strength']:.0f}",
                *losses,
            ]
        )
    return markdown_table(
        ["task, labels", "data", "model", AT_0, CONVFY, "difference", "strength", *others], rows
    )
