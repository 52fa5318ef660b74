"""Exported models on real data: do they agree with Python, and how fast are they?

The agreement is measured in another interpreter, which needs only ONNX Runtime and NumPy.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.timing import milliseconds, print_header, print_machine, print_row, side_by_side
from convfy import lightgbm, metrics, tasks, xgboost
from convfy.compare import make_preprocessor
from convfy.onnx import to_onnx
from convfy.sklearn import ConvFYClassifier, ConvFYClassifierCV, CostColumns, DecisionClassifier

BATCH = 1000
RUN = """
import numpy, onnxruntime
stored = numpy.load("in.npz").items()
inputs = {name: it.astype(object) if it.dtype.kind == "U" else it for name, it in stored}
decisions, probabilities = onnxruntime.InferenceSession("model.onnx").run(None, inputs)
numpy.savez("out.npz", decisions.astype(str), probabilities)
"""


def cases(folder):
    """Yield a description, a model, and its features and labels."""

    def table(name):
        rows = pd.read_csv(folder / f"{name}.csv.gz").drop(columns="split", errors="ignore")
        return rows.iloc[:, :-1], rows.iloc[:, -1].to_numpy()

    credit, costs = table("german_credit"), tasks.CostMatrix([[0, 5], [1, 0]])
    yield (
        "German credit, tuned linear pipeline",
        make_pipeline(make_preprocessor(), ConvFYClassifierCV(costs)),
        *credit,
    )
    yield "German credit, blend of LightGBM", lightgbm.BoostedClassifierCV(costs), *credit
    yield "German credit, blend of XGBoost", xgboost.BoostedClassifierCV(costs), *credit

    bank = table("bank_marketing_costs")
    costs = CostColumns("cost_fp", "cost_fn", "cost_tp", "cost_tn", "yes", are_features=False)
    yield (
        "bank, costs per row, LightGBM at strength 4",
        lightgbm.BoostedClassifier(costs, strength=4),
        *bank,
    )
    plain = make_pipeline(make_preprocessor(), LogisticRegression(class_weight="balanced"))
    yield "bank, costs per row, `DecisionClassifier`", DecisionClassifier(plain, costs), *bank

    X, y = table("pendigits")
    X = StandardScaler().fit_transform(X)
    matrix = tasks.CostMatrix(np.random.default_rng(0).uniform(1, 10, (10, 10)) * (1 - np.eye(10)))
    for strength in (1, 16):
        yield (
            f"pendigits, 10 x 10 costs, linear at strength {strength}",
            ConvFYClassifier(matrix, strength=strength),
            X,
            y,
        )
    yield (
        "pendigits, rejection, XGBoost at strength 16",
        xgboost.BoostedClassifier(tasks.Reject(0.1), strength=16),
        X,
        y,
    )
    yield (
        "pendigits, macro F1, around `LGBMClassifier`",
        DecisionClassifier(LGBMClassifier(verbose=-1), metrics.MacroF1()),
        X,
        y,
    )
    probabilities = LogisticRegression(C=1e-3).fit(X, y).predict_proba(X)
    yield (
        "pendigits, coverage, `DecisionRule`",
        metrics.DecisionRule(metrics.Coverage(0.9)),
        probabilities,
        y,
    )

    rows = pd.read_csv(folder / "clinc150.csv.gz").query("domain != 'oos'").iloc[::3]
    X = make_pipeline(TfidfVectorizer(), TruncatedSVD(64, random_state=0)).fit_transform(rows.text)
    for name, back_off in (("", False), (" with back-off", True)):
        tree = tasks.Hierarchy(rows[["domain", "intent"]].drop_duplicates(), back_off)
        model = ConvFYClassifier(tree, strength=16, C=10, tol=1e-2)
        yield f"CLINC150, hierarchy{name}, linear at strength 16", model, X, rows.intent.to_numpy()


def feed_of(X):
    if isinstance(X, np.ndarray):
        return {"X": X}
    return {name: np.asarray(column)[:, None] for name, column in X.items()}


def run_elsewhere(python, exported, X):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.onnx").write_bytes(exported)
        feed = {key: it.astype(str) if it.dtype == object else it for key, it in feed_of(X).items()}
        np.savez(folder / "in.npz", **feed)
        subprocess.run([python, "-c", RUN], cwd=folder, check=True)
        return list(np.load(folder / "out.npz").values())


def measure(name, model, X, y, python):
    X, new, y, _ = train_test_split(X, y, random_state=0)
    exported = to_onnx(model.fit(X, y), X).SerializeToString()
    decisions, probabilities = run_elsewhere(python, exported, new)
    differing = np.count_nonzero(decisions != model.predict(new).astype(str))
    error = abs(probabilities - model.predict_proba(new)).max()

    session, single = onnxruntime.InferenceSession(exported), []
    batch = new.sample(BATCH, replace=True, random_state=0) if hasattr(new, "iloc") else new[:BATCH]
    feed = feed_of(batch)
    for row in range(BATCH):
        one, start = {key: it[row : row + 1] for key, it in feed.items()}, time.perf_counter()
        session.run(None, one)
        single.append(1e3 * (time.perf_counter() - start))
    calls = {"onnx": lambda: session.run(None, feed), "predict": lambda: model.predict(batch)}
    times = side_by_side(calls, rounds=5, pause=0.2)
    one_row = f"{np.mean(single):.2f} / {np.quantile(single, 0.99):.2f}"
    batches = (milliseconds(times, it).removesuffix(" ms") for it in calls)
    print_row(name, f"{differing} of {len(new):,}", f"{error:.0e}", one_row, *batches)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the data; see docs/data.md")
    parser.add_argument("--python", default=sys.executable, help="the other interpreter")
    options = parser.parse_args()
    print_machine("onnxruntime")
    print_header(
        "model",
        "other decisions",
        "largest error",
        "one row, mean / 99%",
        "1,000 rows",
        "`predict`",
    )
    for case in cases(options.folder):
        measure(*case, options.python)
