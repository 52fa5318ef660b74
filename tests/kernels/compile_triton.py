"""Compile the Triton programs for a GPU that need not exist, and print what each one uses.

The interpreter runs Python, so it would miss what Triton's compiler refuses. This runs in a process
of its own, since Triton chooses between the two when it is imported.
"""

import json
import re
import subprocess
import sys
import tempfile
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from convfy import ConvFY, tasks
from convfy._kernels.target import Target
from convfy._kernels.triton import launch


def random_costs(size):
    return tasks.CostMatrix(np.random.default_rng(0).random((size, size)))


def train(task, shape, dtype=torch.bfloat16, form="indices", n_decisions=None, score_scale=1):
    scores, size = torch.empty(shape, dtype=dtype), shape[1]
    target = Target(torch.zeros(scores.numel() // size, dtype=torch.int64), None, -100)
    if form != "indices":
        target = target._replace(smoothing=0.1, class_weight=torch.ones(size), mixes_classes=True)
    if form == "rows" or isinstance(task, tasks.Hamming):
        target = target._replace(labels=scores.float())
    if n_decisions:
        target = target._replace(costs=torch.empty(shape[0], size, n_decisions))
    kernel = ConvFY(task, score_scale=score_scale)._kernel(size, "float32", "triton", n_decisions)
    if form == "smoothed":
        kernel = kernel.on_device(scores, target, torch.ones(()))
    loss, saved = kernel.forward(scores, target, "mean", True)
    kernel.backward(scores, target, saved, loss, True)


def predict(task, shape):
    scores = torch.zeros(shape)
    compiled = ConvFY(task)._kernel(shape[1], "float32", "triton").compiled
    if compiled.stages.decide:
        return compiled.decide(scores)
    return compiled.weights(scores.double(), None)


CLOSED = [tasks.ZeroOne(), tasks.Reject(0.2), tasks.TopK(5), tasks.Ordinal(), tasks.Hamming()]


def every_program():
    """Each program once, and each closed form on its largest tile."""
    for task in CLOSED:
        train(task, (2, 32768))
    predict(None, (2, 1000))
    ConvFY()._kernel(50257, "float32", "triton").logits(torch.zeros(2, 50257, dtype=torch.bfloat16))
    train(None, (2, 4), n_decisions=5)
    train(None, (2, 50257), score_scale=3)


def every_variant():
    """Each task on its smallest and its largest tile, and each form of labels and of layout."""
    every_program()
    for task in CLOSED:
        train(task, (2, 10), torch.float32, "smoothed" if task != tasks.Hamming() else "indices")
        predict(task, (2, 1000))
        train(task, (2, 32768), score_scale=3)
    train(None, (2, 50257), torch.float16, "rows")
    train(None, (2, 150, 64), form="smoothed")
    ConvFY()._kernel(1000, "float32", "triton").mean(torch.zeros(2, 1000))
    train(random_costs(10), (2, 10))
    train(random_costs(1000), (2, 1000))
    predict(random_costs(100), (2, 100))


def binaries_that_the_probe_missed(capability):
    """Return the programs that odd calls run in a variant which their probe did not compile."""
    probed, missed = set(), []

    def note(binary, _):
        if threading.current_thread() is not threading.main_thread():  # the probe has its own
            probed.add(binary.hash)
        elif binary.hash not in probed:
            missed.append(binary.name)

    def odd_calls():
        labels, weights = torch.zeros(1027, dtype=torch.int64)[1:], torch.ones(4)[1:]
        for scores in (torch.zeros(2, 3, 513), torch.zeros(1027, 3)[1:]):
            target = Target(labels, None, -100, 0.0, weights, True)
            kernel = ConvFY()._kernel(3, "float32", "cuda").on_device(scores, target, weights[0])
            saved = kernel.forward(scores, target, "none", True)[1]
            kernel.backward(scores, target, saved, torch.ones(1027)[1:], True)

    # Nothing runs, so there are no results for the probe to compare.
    with mock.patch.object(torch.testing, "assert_close"):
        only_compile(capability, odd_calls, note)
    assert probed
    return missed


def resources_used(capability, calls):
    """Return the registers and the bytes of stack of each program that `calls` launches."""
    found = []

    def note(binary, arguments):
        with tempfile.NamedTemporaryFile() as file:
            file.write(binary.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        numbers = {name: int(count) for name, count in re.findall(r"(\w+):(\d+)", usage)}
        spilled = numbers["STACK"] + numbers["LOCAL"]
        found.append([binary.name, list(arguments[0].shape), numbers["REG"], spilled])

    only_compile(capability, calls, note)
    return found


def only_compile(capability, calls, note):
    """Make `calls`, and hand `note` each binary and its arguments in place of running it."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
    )
    run = triton.JITFunction.run

    def compile_and_note(program, *arguments, grid, warmup, **options):
        note(run(program, *arguments, grid=grid, warmup=True, **options), arguments)

    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(triton.JITFunction, "run", compile_and_note),
        mock.patch.object(launch, "_capability", return_value=capability // 10),
    ):
        calls()


if __name__ == "__main__":
    capability = int(sys.argv[1])
    calls = {"programs": every_program, "variants": every_variant}[sys.argv[2]]
    programs = resources_used(capability, calls)
    missed = binaries_that_the_probe_missed(capability) if capability == 90 else []
    print(json.dumps([programs, missed]))
