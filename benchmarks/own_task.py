"""What a task of your own costs, beside a built-in one or the time spent in its own routine.

Usage: python -m benchmarks.own_task
"""

import time
import timeit
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np

from convfy import ConvFY, tasks
from convfy.jax import conv_fy_loss
from tools.pages import class_in

RNG, INSIDE = np.random.default_rng(0), []


class Subclass(tasks.ZeroOne):
    pass


@dataclass(frozen=True)
class Loaves(tasks.SingleLabelTask):
    def count_decisions(self, size):
        return size

    def class_loss(self, made, sold, size):
        return np.maximum(made - sold, 3 * (sold - made))


class Timed(class_in("tutorials/own-task.md", "LabelRanking")):
    def best_decision(self, mean):
        start = time.perf_counter()
        decisions = super().best_decision(mean)
        INSIDE.append(time.perf_counter() - start)
        return decisions


def beside_built_in(own, built_in, rows=4096, size=20):
    scores, labels = (
        3 * RNG.standard_normal((rows, size), np.float32),
        RNG.integers(size, size=rows),
    )
    calls = [partial(ConvFY(task).value_and_grad, scores, labels) for task in (own, built_in)]
    seconds = np.min([[timeit.timeit(call, number=3) for call in calls] for _ in range(30)], axis=0)
    print(f"{type(own).__name__} over {type(built_in).__name__}: {seconds[0] / seconds[1]:.2f}")


def beside_its_routine(items, scale, rows=256):
    scores = scale * RNG.standard_normal((rows, items**2), np.float32)
    labels, cells = RNG.random((rows, items)).argsort(), []
    jitted = jax.jit(jax.value_and_grad(lambda *pair: conv_fy_loss(*pair, Timed()).sum()))
    for call in (ConvFY(Timed()).value_and_grad, jitted):
        results = []
        for _ in range(4):  # the first compiles
            INSIDE.clear()
            start = time.perf_counter()
            jax.block_until_ready(call(scores, labels))
            results.append((time.perf_counter() - start, sum(INSIDE)))
        total, inside = min(results)
        cells.append(f"{total / inside:.1f} ({1e6 * total / rows:.0f} µs a row)")
    print(f"LabelRanking of {items}, scale {scale}: NumPy {cells[0]}, jit {cells[1]}")


if __name__ == "__main__":
    beside_built_in(Subclass(), tasks.ZeroOne())
    beside_built_in(
        Loaves(), tasks.CostMatrix.from_function(partial(Loaves().class_loss, size=20), range(20))
    )
    for items in (4, 11):
        for scale in (3, 1, 0.1, 0):
            beside_its_routine(items, scale)
