"""Time every kind of call beside its peer, on shapes drawn at random, and list the worst first."""

import argparse
import itertools
import math
import re
from functools import partial

import numpy as np
import torch
from calls import (
    Inputs,
    beside_a_product,
    method_of_the_loss,
    mixture,
    prediction,
    through_jax,
    through_numpy,
    through_the_layer,
    through_torch,
    whole_run,
)
from timing import keep_freed_memory, print_header, print_machine, print_row, ratio, side_by_side

from convfy import tasks
from convfy._kernels.cpu.runtime.simd import VECTOR_BYTES

SCALES = [0.1, 3]
FIXED_SHAPES = [(256, 10), (65536, 10), (4096, 100), (4096, 1000), (512, 32000)]
CLOSED_FORMS = ["reject", "top-k", "ordinal", "ordinal squared"]
LABEL_ROWS = ["Hamming", "precision", "NDCG"]
OTHER_TASKS = [*CLOSED_FORMS, *LABEL_ROWS, "defer", "matrix", "F-beta"]


class Draws:
    """Random inputs. Sizes are uniform in their logarithm."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def between(self, low, high):
        return round(low * (high / low) ** self.rng.random())

    def task(self, name, size):
        k = min(5, size // 2)
        if name == "matrix":
            costs = self.rng.random((size, size))
            # With few classes one random decision may beat all the others.
            return tasks.CostMatrix(costs * (1 - np.eye(size)) if size < 10 else costs)
        if name == "uneven tree":
            # A fifth as many inner nodes as classes, each under a random earlier one.
            inner = [[0]]
            for node in range(1, max(2, size // 5)):
                inner.append([*inner[self.rng.integers(node)], node])
            parents = self.rng.integers(len(inner), size=size)
            return tasks.Hierarchy(
                [[*inner[it], f"class {place}"] for place, it in enumerate(parents)]
            )
        if name == "tree":
            # Ten children to a node, and one unit for each level up to the common ancestor.
            ancestors = np.arange(size) // 10 ** np.arange(3)[:, None]
            return tasks.CostMatrix((ancestors[:, :, None] != ancestors[:, None]).sum(axis=0))
        return {
            "0-1": tasks.ZeroOne(),
            "reject": tasks.Reject(0.2),
            "top-k": tasks.TopK(k),
            "ordinal": tasks.Ordinal(),
            "ordinal squared": tasks.Ordinal("squared"),
            "Hamming": tasks.Hamming(),
            "precision": tasks.PrecisionAtK(k),
            "NDCG": tasks.NDCG(),
            "defer": tasks.Defer(0.1),
            "F-beta": tasks.FBeta(),
        }[name]

    def paths(self, size, is_uneven):
        """Draw a taxonomy of 2 to 4 even levels, or one whose subtrees have random sizes."""
        if not is_uneven:
            depth = self.rng.integers(2, 5)
            width = math.ceil(size ** (1 / depth))
            return [[(up, it // width**up) for up in range(depth)[::-1]] for it in range(size)]
        names = itertools.count()

        def grow(path, size):
            if size == 1:
                return [path]
            count = min(size, self.rng.integers(2, 13))
            sizes = 1 + self.rng.multinomial(size - count, self.rng.dirichlet(np.ones(count)))
            return [end for it in sizes for end in grow([*path, next(names)], it)]

        return grow([], size)

    def inputs(self, name, rows=(512, 16384), size=(5, 2000), scale=None, **options):
        """Draw a shape from these ranges, with at most 8 million scores."""
        limits = {"matrix": 100, "F-beta": 100, "ordinal": 200, "ordinal squared": 200, "NDCG": 200}
        size = self.between(size[0], max(size[0], min(size[1], limits.get(name, size[1]))))
        size = tasks.FBeta().n_scores(max(2, int(size**0.5) - 1)) if name == "F-beta" else size
        rows = min(self.between(*rows), 2**23 // size)
        scale = self.rng.choice(SCALES) if scale is None else scale
        return Inputs(self.task(name, size), rows, size, float(scale), **options)


def groups(draws):
    """Yield each group's name, its goal, how it is called, and its inputs."""
    one, few = draws.inputs, range(4)
    yield (
        "0-1, ten fixed cases",
        1.3,
        through_torch,
        [Inputs(tasks.ZeroOne(), *shape, scale) for shape in FIXED_SHAPES for scale in SCALES],
    )
    yield "0-1", 1.3, through_torch, [one("0-1", (256, 65536), (2, 32000)) for _ in range(8)]
    for name, options in {
        "weights and smoothing": {"weighted": True, "smoothing": 0.1},
        "probability targets": {"soft": True},
        "bfloat16": {"dtype": torch.bfloat16},
    }.items():
        yield f"0-1, {name}", 1.2, through_torch, [one("0-1", **options) for _ in few]
    images = [(draws.between(48, 256), draws.between(48, 256)) for _ in few]
    yield (
        "0-1, images",
        1.2,
        through_torch,
        [one("0-1", (2, 16), (2, 21), image=it) for it in images],
    )
    yield (
        "closed forms with smoothing",
        2.5,
        through_torch,
        [one(name, smoothing=0.1) for name in 2 * CLOSED_FORMS],
    )
    yield (
        "closed forms",
        2.5,
        through_torch,
        [one(name) for name in 2 * (CLOSED_FORMS + LABEL_ROWS)],
    )
    yield (
        "small batches",
        1.6,
        through_torch,
        [one(name, (32, 128), (3, 10)) for name in 2 * OTHER_TASKS],
    )
    yield "Defer", 5, through_torch, [one("defer") for _ in few]
    yield (
        "Tsallis",
        5,
        through_torch,
        [
            one(name, entropy="tsallis")
            for name in ("0-1", "0-1", "reject", "top-k", "Hamming", "ordinal")
        ],
    )
    yield "two classes, a matrix", 1.5, through_torch, [one("matrix", size=(2, 2)) for _ in few]
    yield (
        "two classes, costs per row",
        2.5,
        through_torch,
        [one("0-1", size=(2, 2), row_costs=True) for _ in few],
    )
    for size, goal in ((10, 2.5), (26, 4), (100, 8)):
        yield (
            f"random matrix, {size} classes",
            goal,
            through_torch,
            [one("matrix", (4096, 4096), (size, size), scale) for scale in SCALES],
        )
    yield "F-beta", None, through_torch, [one("F-beta") for _ in range(2)]

    def wide(name, scale):
        size = draws.between(600, 1000)
        return Inputs(draws.task(name, size), 256, size, scale)

    yield (
        "wide random matrix, in products",
        10,
        beside_a_product,
        [wide("matrix", it) for it in SCALES],
    )
    yield (
        "wide tree at scale 2, in products",
        10,
        beside_a_product,
        [wide("tree", 2) for _ in range(2)],
    )
    yield (
        "wide tree near 0, in products",
        10_000,
        beside_a_product,
        [wide("tree", scale) for scale in (0, 0.003, 0.02, 0.3)],
    )

    def taxonomies(scales, back_off=False):
        shapes = [(draws.between(1000, 10_000), it) for it in scales for _ in range(2)]
        return [
            Inputs(tasks.Hierarchy(draws.paths(size, place % 2), back_off), 256, size, scale)
            for place, (size, scale) in enumerate(shapes)
        ]

    yield "hierarchy at scale 2", 10, through_torch, taxonomies([2, 2, 2])
    yield "hierarchy at any scale", 60, through_torch, taxonomies([0, 0.02, 0.3, 8])
    yield "hierarchy with back-off", 10, through_torch, taxonomies([0, 2, 8], back_off=True)
    for method in ("predict", "predict_proba"):
        yield (
            f"{method}, over training",
            1,
            partial(prediction, method),
            [one(name) for name in ("0-1", *OTHER_TASKS)],
        )
    yield "layer, 0-1", 2, through_the_layer, [one("0-1") for _ in range(8)]
    yield "layer, 0-1, small", 2, through_the_layer, [one("0-1", (32, 256), (3, 10)) for _ in few]
    yield (
        "layer, other closed forms",
        None,
        through_the_layer,
        [one(name) for name in 2 * (*CLOSED_FORMS, "Hamming")],
    )
    yield "NumPy", None, through_numpy, [one(name) for name in ("0-1", *OTHER_TASKS)]
    yield (
        "JAX, 0-1, rejection, top-k",
        2.5,
        through_jax,
        [one(name) for name in 2 * ("0-1", "reject", "top-k")],
    )
    yield "JAX, ordinal", 2, through_jax, [one(name) for name in 2 * CLOSED_FORMS[2:]]
    yield (
        "JAX, a 10-class matrix",
        6,
        through_jax,
        [one("matrix", size=(10, 10), scale=it) for it in SCALES],
    )
    yield (
        "JAX, other tasks",
        None,
        through_jax,
        [one(name, (512, 2048), (5, 50)) for name in (*LABEL_ROWS, "defer", "F-beta")],
    )
    for size, goal in ((12, 6), (80, 15)):
        cases = [one("matrix", (512, 4096), (size, size), it) for it in SCALES]
        yield f"JAX, {size} costs", goal, through_jax, cases
    yield from strong_losses(draws)
    for method in ("solve", "sample", "regret", "hvp"):
        cases = [one(name, (512, 4096), (5, 500)) for name in ("0-1", *OTHER_TASKS, "uneven tree")]
        yield f"{method}, over training", 10, partial(method_of_the_loss, method), cases
    for name in ("top-k", *LABEL_ROWS):
        cases = [one(name, (256, 1024), (10, 100)) for _ in range(2)]
        yield f"mixture, {name}, over writing its result", 2, mixture, cases
    for name, goal in (("0-1", 1.5), ("top-k", 2.5)):
        yield f"JAX, {name} alone", goal, through_jax, [one(name) for _ in range(6)]


def strong_losses(draws):
    """Yield the groups at the strengths that the manual advises."""
    for name, goals in (("uneven tree", (1.3, 1.7, 2.5)), ("matrix", (1.3, 1.8, 5))):
        for strength, goal in zip((4, 16, 64), goals, strict=True):
            size = draws.between(80, 100)
            inputs = Inputs(draws.task(name, size), 128, size, 1, strength=strength)
            yield f"a whole run, {name}, strength {strength}", goal, whole_run, [inputs]
    for name, goal in (("uneven tree", 50), ("matrix", 300), ("F-beta", 500)):
        cases = [draws.inputs(name, (400, 650), (80, 120), 2, strength=64) for _ in range(2)]
        yield f"strength 64, {name}", goal, through_torch, cases


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="time the groups that match it")
    parser.add_argument("--seed", type=int, default=np.random.default_rng().integers(10**6))
    parser.add_argument("--all", action="store_true", help="print every case as it is timed")
    options = parser.parse_args()
    keep_freed_memory()
    print_machine("torch", "jax")
    print(f"seed {options.seed}, vectors of {VECTOR_BYTES} bytes")
    results = []
    for name, goal, calls, cases in groups(Draws(options.seed)):
        ratios = []
        for inputs in cases if re.search(options.pattern, name) else ():
            # NumPy arrays run on another pool than the peer, whose workers would hold its cores.
            pause = 0.05 if calls is through_numpy else 0.0
            rounds = 1 if goal == 10_000 else 3 if calls is whole_run else 7
            times = side_by_side(calls(inputs), rounds, 0.02, pause)
            ratios.append(ratio(times, "ours", "peer"))
            if options.all:
                ours, peer = (1e3 * np.median(times[who]) for who in ("ours", "peer"))
                print(
                    f"{ratios[-1]:8.2f} {ours:9.3f} ms {peer:9.3f} ms  {name}: {inputs}", flush=True
                )
        if ratios:
            worst, mean = max(ratios), np.exp(np.log(ratios).mean())
            cells = name, goal or "", f"{mean:.3g}", f"{worst:.3g}", cases[np.argmax(ratios)]
            results.append((worst / (goal or np.inf), cells))
    print_header("call", "goal", "geometric mean", "worst", "the worst case")
    for _, cells in sorted(results, key=lambda result: -result[0]):
        print_row(*cells)


if __name__ == "__main__":
    main()
