"""Time forward and backward on a GPU beside cross-entropy, and write the results as JSON."""

import argparse
import json
from functools import partial
from importlib.metadata import version
from pathlib import Path

import jax
import numpy as np
import optax
import torch
import torch.nn.functional as F
from calls import training_step
from timing import milliseconds, print_header, print_row, ratio, side_by_side

from convfy import tasks
from convfy.jax import conv_fy_loss as jax_loss
from convfy.torch import ConvFYLoss, linear_conv_fy_loss

CLOSED_FORMS = [tasks.ZeroOne(), tasks.Reject(0.2), tasks.TopK(5), tasks.Ordinal(), tasks.Hamming()]
SCALES = [0.1, 3]
# Calls are queued, as in a training loop, and the host waits once for all of them.
CALLS_IN_A_TURN = 10


def random_costs(size):
    return tasks.CostMatrix(np.random.default_rng(0).random((size, size)))


def torch_steps(task, shape, scale, dtype, device, compiles):
    scores = (scale * torch.randn(shape, device=device)).to(dtype).requires_grad_()
    labels, peer = torch.randint(shape[1], shape[:1], device=device), F.cross_entropy
    if task == tasks.Hamming():
        labels, peer = torch.rand_like(scores).round(), F.binary_cross_entropy_with_logits
    losses = {"convfy": ConvFYLoss(task), "eager": peer}
    if compiles:
        losses["compiled"] = torch.compile(peer, dynamic=False)
    return {name: training_step(loss, scores, labels) for name, loss in losses.items()}


def linear_steps(shape, features, device):
    sizes, options = ((shape[0], features), (shape[1], features)), {"dtype": torch.bfloat16}
    layer = [(torch.randn(it, device=device, **options) / 8).requires_grad_() for it in sizes]
    labels = torch.randint(shape[1], shape[:1], device=device)
    losses = {
        "convfy": lambda: linear_conv_fy_loss(*layer, labels),
        "eager": lambda: F.cross_entropy(F.linear(*layer), labels),
    }
    if device == "cuda":
        from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

        losses["Liger"] = lambda: LigerFusedLinearCrossEntropyFunction.apply(*layer, labels)[0]
    return {name: lambda f=f: torch.autograd.grad(f(), layer) for name, f in losses.items()}


def jax_steps(task, shape, scale):
    scores = scale * jax.random.normal(jax.random.key(0), shape)
    labels = jax.random.randint(jax.random.key(1), shape[:1], 0, shape[1])
    peer = optax.losses.softmax_cross_entropy_with_integer_labels
    return {
        name: partial(jax.jit(jax.value_and_grad(lambda s, y, f=f: f(s, y).mean())), scores, labels)
        for name, f in {"convfy": partial(jax_loss, task=task), "optax": peer}.items()
    }


def cases(device, fraction):
    """Yield each case's description, its steps, and its goals: ratios to peers, or milliseconds."""

    def cut(rows, size):
        return max(2, int(rows * fraction)), size

    for rows, size in [(16384, 32768), (8192, 50257), (4096, 128256)]:
        for scale in (0.1, 1, 3):
            shape = cut(rows, size)
            steps = torch_steps(CLOSED_FORMS[0], shape, scale, torch.bfloat16, device, True)
            yield ("torch", "ZeroOne", shape, scale), steps, {"eager": 0.5, "compiled": 1.0}
    for scale in SCALES:
        for task in CLOSED_FORMS[1:]:
            steps = torch_steps(
                task, shape := cut(12000, 21843), scale, torch.bfloat16, device, False
            )
            yield ("torch", type(task).__name__, shape, scale), steps, {"eager": 0.5}
        for task, shape, goals in [
            *((it, cut(256, 1000), {"eager": 1.5}) for it in CLOSED_FORMS),
            *((it, cut(65536, 10), {"eager": 1.5}) for it in CLOSED_FORMS),
            (random_costs(100), cut(256, 100), {"milliseconds": 0.5}),
            (random_costs(1000), cut(256, 1000), {"milliseconds": 2.0}),
        ]:
            steps = torch_steps(task, shape, scale, torch.float32, device, False)
            yield ("torch", type(task).__name__, shape, scale), steps, goals
    for size, features in [(50000, 1024), (50257, 768), (128256, 4096)]:
        steps = linear_steps(shape := cut(8192, size), features, device)
        goals = {"Liger": 1.0} if "Liger" in steps else {}
        yield (
            ("torch", f"linear, {features} features", shape, round(features**0.5 / 64, 2)),
            steps,
            goals,
        )
    for task, shape in [
        *((it, cut(4096, 1000)) for it in CLOSED_FORMS[:4]),
        (CLOSED_FORMS[0], cut(65536, 10)),
        (random_costs(10), cut(4096, 10)),
    ]:
        yield ("JAX", type(task).__name__, shape, 3), jax_steps(task, shape, 3), {}


def turn(step, wait):
    for _ in range(CALLS_IN_A_TURN):
        result = step()
    wait(result)


def measure(device, fraction):
    def torch_wait(_):
        torch.get_device_module(device).synchronize()

    print_header("front end", "loss", "shape", "scale", "time", "of each peer", "goals missed")
    for case, steps, goals in cases(device, fraction):
        wait = jax.block_until_ready if case[0] == "JAX" else torch_wait
        turns = {name: partial(turn, step, wait) for name, step in steps.items()}
        times = {name: it / CALLS_IN_A_TURN for name, it in side_by_side(turns).items()}
        ratios = {peer: ratio(times, "convfy", peer) for peer in times if peer != "convfy"}
        found = {"milliseconds": 1e3 * float(np.median(times["convfy"])), **ratios}
        missed = [name for name, goal in goals.items() if found[name] > goal]
        peers = ", ".join(f"{value:.2f} {peer}" for peer, value in ratios.items())
        print_row(*case, milliseconds(times, "convfy"), peers, ", ".join(missed))
        described = dict(zip(("front_end", "loss", "shape", "scale"), case, strict=True))
        yield described | {"measured": found, "goals": goals, "missed": missed}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--device", default="cuda", help="torch's device")
    parser.add_argument("--fraction", type=float, default=1.0, help="the share of the rows to take")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    results = {
        "device": torch.cuda.get_device_name() if arguments.device == "cuda" else arguments.device,
        "jax_device": jax.devices()[0].device_kind,
        "versions": {name: version(name) for name in ("torch", "triton", "jax")},
        "cases": [],
    }
    for result in measure(arguments.device, arguments.fraction):
        results["cases"].append(result)
        arguments.output.write_text(json.dumps(results, indent=1))  # a run that is cut keeps these
