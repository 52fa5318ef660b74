"""Which score scale and which warm-up suit a strength, at the learning rate that suits no strength.

Only training rows are used: some to train, and others, with their true labels, to validate.
"""

import argparse
import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from joblib import Parallel, delayed

from benchmarks.study.embeddings import ENCODER, embedded
from benchmarks.study.encoders import batches, token_states, top_of
from benchmarks.study.report import markdown_table
from convfy.torch import conv_fy_loss

PUBLISHED_RESULTS = Path(__file__).with_name("scale.jsonl")
TRAINING_ROWS, VALIDATION_ROWS, NOISE = 2700, 2000, 0.3
STRENGTHS, WARMUP, OTHER_WARMUPS = (1, 4, 16), 50, (0, 200)
RULES = {
    "1": lambda strength: 1,
    "√(1 + strength)": lambda strength: (1 + strength) ** 0.5,
    "1 + 2 √strength": lambda strength: 1 + 2 * strength**0.5,
    "1 + strength": lambda strength: 1 + strength,
    "1 + 3 strength": lambda strength: 1 + 3 * strength,
}
# The encoder with its number of trained layers, the steps, and the middle rates for AdamW and SGD.
MODELS = {
    "two layers of e5-small": (("intfloat/e5-small-v2", 2), 300, 5e-4, None),
    "last layer of MiniLM": ((ENCODER, 1), 500, 5e-4, 0.3),
    "linear head": (None, 1000, 0.02, 3.0),
    "network head": (None, 1000, 0.003, 0.3),
    "network from scratch": (None, 2000, 0.006, 0.06),
}
CELLS = [
    (model, optimizer, labels)
    for model, (*_, sgd_rate) in MODELS.items()
    for optimizer in (["AdamW", "SGD"] if sgd_rate else ["AdamW"])
    for labels in ("clean", "by class")
]


@cache
def rows_for(folder, model):
    """Return the inputs and the true labels: letter for a network from scratch, or clinc150."""
    rng, encoder = np.random.default_rng(0), MODELS[model][0]
    name = "letter" if model == "network from scratch" else "clinc150"
    table = pd.read_csv(folder / f"{name}.csv.gz")
    table = table[(table.split == "train") & (table.get("intent") != "oos")]
    table = table.iloc[rng.permutation(len(table))[: TRAINING_ROWS + VALIDATION_ROWS]]
    if name == "letter":
        X, y = table.select_dtypes("number"), table.lettr
        X = torch.tensor(((X - X.mean()) / X.std()).to_numpy(np.float32))
    else:
        texts, y = table.text.tolist(), table.intent
        X = token_states(*encoder, texts) if encoder else torch.tensor(embedded(texts))
    return X, torch.tensor(pd.factorize(y, sort=True)[0])


def network_for(model, X, size):
    """Return a new network, and a function from rows to its scores."""
    if encoder := MODELS[model][0]:
        top = top_of(*encoder, size)
        return top, lambda rows: top(**X.batch(rows)).logits
    widths = {"linear head": [], "network head": [128]}.get(model, [128, 128])
    layers = []
    for before, after in zip([X.shape[1], *widths], [*widths, size], strict=True):
        layers += [torch.nn.Linear(before, after), torch.nn.ReLU()]
    network = torch.nn.Sequential(*layers[:-1])
    return network, lambda rows: network(X[rows])


def validation_error(folder, cell, rate, strength=0, rule="1", warmup=0):
    """Train with the Trainer's schedule, and for an encoder with its clipping too."""
    (model, method, labels), (X, truth) = cell, rows_for(folder, cell[0])
    torch.manual_seed(0)
    size, (encoder, steps, *_) = int(truth.max()) + 1, MODELS[model]
    is_wrong = torch.rand(len(truth)) < (NOISE if labels == "by class" else 0)
    y, (network, scores) = (truth + is_wrong) % size, network_for(model, X, size)
    options = {"momentum": 0.9} if method == "SGD" else {}
    optimizer = getattr(torch.optim, method)(network.parameters(), rate, fused=True, **options)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    network.train()
    for step, rows in enumerate(batches(TRAINING_ROWS, X.lengths if encoder else None, steps)):
        reached = strength * min(1, step / warmup) if warmup else strength
        optimizer.zero_grad()
        conv_fy_loss(RULES[rule](reached) * scores(rows), y[rows], strength=reached).backward()
        if encoder:
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1, foreach=True)
        optimizer.step()
        schedule.step()
    network.eval()
    with torch.no_grad():
        rows = torch.arange(TRAINING_ROWS, len(truth))
        rows = rows[X.lengths[rows].argsort()] if encoder else rows
        decisions = torch.cat([scores(part).argmax(1) for part in rows.split(128)])
    return round(float((decisions != truth[rows]).float().mean()), 4)


def measure(folder, cell):
    """Try each rule at cross-entropy's best rate, and with AdamW at a third of that too."""
    torch.set_num_threads(1)
    middle = MODELS[cell[0]][2 + (cell[1] == "SGD")]
    plain = {it: validation_error(folder, cell, it) for it in (middle / 3, middle, middle * 3)}
    best, runs = min(plain, key=plain.get), []
    # Even at its best rate, e5-small has not finished learning.
    for divisor in (1, 3) if cell[1] == "AdamW" and "e5" not in cell[0] else (1,):
        settings = [(0, "1", 0), *((it, rule, WARMUP) for it in STRENGTHS for rule in RULES)]
        settings += [(4, "1 + strength", it) for it in OTHER_WARMUPS]
        runs += [
            [divisor, *it, validation_error(folder, cell, best / divisor, *it)] for it in settings
        ]
    return {"cell": cell, "rate": best, "runs": runs}


def tables(path=PUBLISHED_RESULTS):
    """Return geometric means of the error over that of plain cross-entropy at the same rate."""
    runs = pd.DataFrame(
        [*record["cell"], *run]
        for record in map(json.loads, path.read_text().splitlines())
        for run in record["runs"]
    )
    cell = ["model", "optimizer", "labels", "rate"]
    runs.columns = [*cell, "strength", "scale", "warm-up", "error"]
    runs = runs.merge(runs.query("strength == 0")[[*cell, "error"]], on=cell, suffixes=("", "_0"))
    runs = runs.assign(log=np.log(runs.error / runs.error_0)).query("strength > 0")
    runs["rate"] = runs.rate.map({1: "the best", 3: "a third of it"})
    runs = runs.sort_values("optimizer", kind="stable")

    def table(rows, index, columns):
        means = np.exp(rows.pivot_table("log", index, columns, sort=False)).map("{:.2f}".format)
        header = [*index, *(f"{columns} {it}" for it in means.columns)]
        return markdown_table(header, means.reset_index().to_numpy().tolist())

    by_warmup = runs.query("strength == 4 & scale == '1 + strength' & optimizer == 'AdamW'")
    return {
        "scales": table(
            runs[runs["warm-up"] == WARMUP], ["optimizer", "rate", "strength"], "scale"
        ),
        "warmups": table(by_warmup.sort_values("warm-up", kind="stable"), ["rate"], "warm-up"),
    }


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.study.scale", description=__doc__)
    parser.add_argument("data", type=Path, help="the data folder; see docs/data.md")
    parser.add_argument("results", type=Path, help="a JSON Lines file, which gets a line per cell")
    options = parser.parse_args()
    options.results.touch()
    done = [tuple(json.loads(it)["cell"]) for it in options.results.read_text().splitlines()]
    for model in MODELS:  # once, before the workers share the stored features
        rows_for(options.data, model)
    jobs = (delayed(measure)(options.data, cell) for cell in CELLS if cell not in done)
    for record in Parallel(-1, return_as="generator_unordered")(jobs):
        with options.results.open("a") as file:
            print(json.dumps(record), file=file)
    for name, table in tables(options.results).items():
        print(f"<!-- {name} -->\n{table}\n")


if __name__ == "__main__":
    main()
