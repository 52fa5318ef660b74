"""The tables of docs/results.md."""

import numpy as np
from scipy import stats

from benchmarks.study.cells import ARGMAX, BAYES, BLEND_AT_0, CELLS, CONVFY, CONVFY_ALONE, MODELS
from benchmarks.study.specialists import specialist_for

LEVEL = 0.05
# Ni et al., NeurIPS 2019: cross-entropy with Chow's rule at cost 0.2, read off their plots.
PUBLISHED_REJECTION = {"vehicle": 0.110, "satimage": 0.077, "letter": 0.083}


def tables(records):
    """Return each table by its name, as Markdown."""
    records = {cell: records[cell] for cell in CELLS if cell in records}
    made = {"summary": _summary(records), "tests": _tests(records), "price": _price(records)}
    made |= {"specialists": _specialists(records), "rejection": _rejection(records)}
    return made | {model: _cells(records, model) for model in MODELS}


def holm(p_values):
    """Return which hypotheses Holm's method rejects at `LEVEL`."""
    order = np.argsort(p_values)
    passes = np.asarray(p_values)[order] <= LEVEL / np.arange(len(order), 0, -1)
    return np.logical_and.accumulate(passes)[np.argsort(order)]


def geometric_mean(records, method, rival=BAYES, figure="loss"):
    """Return the geometric mean of a ratio over cells, and its standard error over data sets."""
    logs = np.log([it[method][figure] / it[rival][figure] for it in records.values()])
    _, data = np.unique([cell.data for cell in records], return_inverse=True)
    sums = np.bincount(data, logs - logs.mean())  # the cells of one data set share its rows
    error = np.sqrt((sums**2).sum() * len(sums) / max(len(sums) - 1, 1)) / len(logs)
    return np.exp(logs.mean()), np.exp(logs.mean()) * error


def markdown_table(head, rows):
    return "\n".join(
        "| " + " | ".join(map(str, r)) + " |" for r in [head, ["---"] * len(head), *rows]
    )


def _groups(records, *fields):
    yield "all", records
    for field in fields:
        for value in dict.fromkeys(getattr(cell, field) for cell in records):
            yield value, {c: it for c, it in records.items() if getattr(c, field) == value}


def _summary(records):
    clean = {cell: it for cell, it in records.items() if not cell.task.endswith("noisy")}
    everything, *parts = _groups(records, "model", "task")
    rows = []
    for name, group in [everything, ("clean labels", clean), *parts]:
        others = (
            f"{geometric_mean(group, it)[0]:.3f}" for it in (ARGMAX, BLEND_AT_0, CONVFY_ALONE)
        )
        ours = [geometric_mean(group, CONVFY, rival) for rival in (BAYES, BLEND_AT_0)]
        rows.append([name, len(group), *others, *("{:.3f} ± {:.3f}".format(*it) for it in ours)])
    head = "argmax", BLEND_AT_0, CONVFY_ALONE, f"**{CONVFY}**", "convfy over the blend at 0"
    return markdown_table(["cells", "count", *head], rows)


def _z_scores(records):
    """Return by how many paired standard errors convfy is worse than the Bayes decision."""
    changes = [
        (it[CONVFY]["loss"] - it[BAYES]["loss"], it[CONVFY]["error"]) for it in records.values()
    ]
    return np.array([change and change / error for change, error in changes])


def _tests(records):
    rows = []
    for name, z in (("better", -_z_scores(records)), ("worse", _z_scores(records))):
        p_values = stats.norm.sf(z)
        counts = (z > 0).sum(), (p_values <= LEVEL).sum(), holm(p_values).sum()
        rows.append([name, *counts, f"{z.max():.1f}"])
    head = "in the mean", f"at p ≤ {LEVEL}", "after Holm's correction", "most standard errors"
    return markdown_table(["cells where convfy is", *head], rows)


def _price(records):
    figures = ("log_loss", BAYES), ("calibration", BAYES), ("seconds", BLEND_AT_0)
    rows = [
        [name, *(f"{geometric_mean(group, CONVFY, rival, it)[0]:.2f}" for it, rival in figures)]
        for name, group in _groups(records, "model")
    ]
    return markdown_table(["cells", "log loss", "calibration error", "tuning time"], rows)


def _difference(methods, name):
    return f"{methods[name]['loss'] - methods[BAYES]['loss']:+.4f} ± {methods[name]['error']:.4f}"


def _specialists(records):
    rows = []
    for cell, methods in records.items():
        if specialist := specialist_for(cell):
            name = specialist[0]
            losses = (f"{methods[it]['loss']:.4f}" for it in (BAYES, CONVFY, name))
            rows.append(
                [
                    *cell,
                    name,
                    *losses,
                    _difference(methods, name),
                    f"{methods[name]['seconds']:.1f}",
                ]
            )
    head = "specialist", "Bayes", "convfy", "its loss", "minus Bayes", "its seconds"
    return markdown_table(["task", "data", "model", *head], rows)


def _rejection(records):
    rows = []
    for data, published in PUBLISHED_REJECTION.items():
        found = [records.get(("reject", data, model)) for model in MODELS]
        if all(found):
            pairs = (f"{it[BAYES]['loss']:.3f} / {it[CONVFY]['loss']:.3f}" for it in found)
            rows.append([data, f"{published:.3f}", *pairs])
    return markdown_table(["data", "published", *MODELS], rows)


def _cells(records, model):
    def pair(methods, figure, rival, digits):
        return " / ".join(f"{methods[name][figure]:.{digits}f}" for name in (rival, CONVFY))

    rows = [
        [
            cell.task,
            cell.data,
            *(f"{it[name]['loss']:.4f}" for name in (ARGMAX, BAYES, BLEND_AT_0, CONVFY)),
            _difference(it, CONVFY),
            f"{it[CONVFY]['loss'] / it[BAYES]['loss']:.2f}",
            pair(it, "log_loss", BAYES, 3),
            pair(it, "calibration", BAYES, 3),
            pair(it, "seconds", BLEND_AT_0, 1),
        ]
        for cell, it in records.items()
        if cell.model == model
    ]
    head = "argmax", "Bayes", "blend at 0", "convfy", "minus Bayes", "ratio"
    return markdown_table(["task", "data", *head, "log loss", "calibration error", "seconds"], rows)
