"""The options, the frameworks' settings, and the choice of the cases that run by default.

`--full` runs every case. Without it, the marks below leave out cases that cost more than they add.
In `full(when=lambda case: ...)`, `case` has the test's parameters as attributes.
"""

import atexit
import gc
import itertools
import os
import random
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import pytest

MARKS = [
    "full(when=None): needs --full; with `when`, only the cases for which `when(case)` is true do",
    "pairwise: without --full, runs just enough cases that any two parameters' values meet",
    "each_value: without --full, runs just enough cases that each parameter takes each value",
]

# The frameworks hold millions of objects, which the collector would keep visiting.
gc.set_threshold(100_000, 20, 100)
atexit.register(gc.unfreeze)  # or Triton reports the frozen ones as leaks
# OpenBLAS's idle threads spin, which doubles the processor time of small fits.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case of every test")
    parser.addoption("--cases", type=int, default=200, help="the size of the differential test")
    parser.addoption("--first-case", type=int, default=0, help="the seed of its first case")


def pytest_configure(config):
    for mark in MARKS:
        config.addinivalue_line("markers", mark)


def pytest_collection():
    """Set the frameworks up. The process that only hands tests to others never gets here."""
    import jax
    import torch

    # Triton reads this once, when it is first imported.
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"

    # The laws are checked in float64. Tests of JAX's float32 default switch this off themselves.
    jax.config.update("jax_enable_x64", True)
    # The inputs are tiny, so compiling takes far longer than running.
    jax.config.update("jax_disable_most_optimizations", True)
    # Two devices show whether a sharded batch works, and stays where it is.
    jax.config.update("jax_num_cpu_devices", 2)

    # XLA's older code generator, which later versions drop, compiles in half the time. The flags
    # are read once, so the programs that tests start still get the default one.
    if jax.__version_info__ < (0, 11):
        flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        with mock.patch.dict(os.environ, XLA_FLAGS=f"{os.environ.get('XLA_FLAGS', '')} {flags}"):
            jax.numpy.ones(2).sum()


@pytest.fixture(autouse=True)
def _seed_torch():
    """What a test draws does not depend on the tests before it."""
    import torch

    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def _freeze_what_lives_on():
    """Libraries force collections, which need not visit what earlier modules have left."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)  # before -k, so that it picks from the same cases
def pytest_collection_modifyitems(config, items):
    if config.getoption("full"):
        return
    cases_of_test, kept = defaultdict(list), set()
    for item in items:
        if not needs_full(item):
            cases_of_test[item.nodeid.partition("[")[0]].append(item)
    for cases in cases_of_test.values():
        if cases[0].get_closest_marker("pairwise"):
            kept.update(covering(cases, 2))
        elif cases[0].get_closest_marker("each_value"):
            kept.update(covering(cases, 1))
        else:
            kept.update(cases)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def needs_full(item):
    return any(
        "when" not in mark.kwargs or mark.kwargs["when"](SimpleNamespace(**item.callspec.params))
        for mark in item.iter_markers("full")
    )


def covering(cases, count):
    """Yield a few of the cases, in which any `count` values meet that meet in one of them."""
    unmet = {}
    for case in random.Random(0).sample(cases, len(cases)):  # or ties would favour first values
        values = [(name, repr(value)) for name, value in case.callspec.params.items()]
        unmet[case] = set(itertools.combinations(values, count))
    while any(unmet.values()):
        best = max(unmet, key=lambda case: len(unmet[case]))
        unmet = {case: left - unmet[best] for case, left in unmet.items()}
        yield best
