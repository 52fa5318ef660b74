"""Time the fit of a `DecisionRule`, in calls of its task's `decide`."""

from functools import partial

import numpy as np
from scipy.special import softmax
from timing import milliseconds, print_header, print_machine, print_row, ratio, side_by_side

from convfy import metrics

SHAPES = (100_000, 10), (100_000, 100), (10_000, 1000)


def main():
    print_machine()
    print_header("rows x classes", "metric", "decide", "fit, in decides")
    for rows, classes in SHAPES:
        rng = np.random.default_rng(0)
        logits = 2 * rng.normal(size=(rows, classes)) - np.log(np.arange(1, classes + 1))
        labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
        probabilities = softmax(0.7 * logits, axis=1)  # too unsure, so that argmax is not best
        classic = (
            metrics.MacroF1,
            metrics.BalancedAccuracy,
            metrics.QuadraticKappa,
            metrics.Matthews,
        )
        for metric in (*(kind() for kind in classic), metrics.Coverage(0.9)):
            fit = partial(metrics.DecisionRule(metric).fit, probabilities, labels)
            decide = partial(fit().task_.decide, probabilities)
            times = side_by_side({"fit": fit, "decide": decide}, rounds=1)
            cells = milliseconds(times, "decide"), f"{ratio(times, 'fit', 'decide'):.0f}"
            print_row(f"{rows} x {classes}", metric, *cells)


if __name__ == "__main__":
    main()
