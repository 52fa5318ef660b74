"""Draw the figures of the docs, except the tutorials': python -m tools.figures DATA."""

import argparse
from pathlib import Path

from benchmarks.study.cells import Cell
from benchmarks.study.data import load
from convfy import ConvFY, plots, tasks
from convfy.lightgbm import BoostedClassifier
from tools.charts import CHARTS
from tools.overview import overview
from tools.pages import DOCS
from tools.simulation import simulation

FOLDER = DOCS / "figures"
STRENGTHS = {"convfy, strength 1": 1, "cross-entropy": 0, "convfy, strength 4": 4}
REJECT_COSTS = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5)


def figures(data):
    """Yield the name of each figure, and the figure."""
    yield "overview", overview()
    for chart in CHARTS:
        yield chart.__name__, chart()
    yield "entropies", plots.entropies()
    yield "binary_loss", plots.binary_loss()
    yield "decision_regions", plots.decision_regions(ConvFY(tasks.Reject(0.4)))
    yield "regret_bound", plots.regret_bound()
    yield "simulation", simulation()

    _, [(train, test)] = load(data, Cell("0-1", "satimage", "lightgbm"))

    def fit(task, strength):
        return BoostedClassifier(task, strength=strength, num_leaves=8).fit(train.X, train.y)

    stated = {name: fit(None, it).predict_proba(test.X) for name, it in STRENGTHS.items()}
    yield "reliability", plots.reliability(stated, test.y)
    predicted = {
        name: [fit(tasks.Reject(cost), strength).predict(test.X) for cost in REJECT_COSTS]
        for name, strength in STRENGTHS.items()
    }
    yield "rejections", plots.rejections_against_errors(predicted, test.y, reject_label=-1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the data folder; see docs/data.md")
    for name, figure in figures(parser.parse_args().data):
        figure.savefig(FOLDER / f"{name}.png", dpi=100)
