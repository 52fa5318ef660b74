"""The CPU kernels' vector functions, and their runs under threads, forks and read-only installs."""

import itertools
import math
import os
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numba
import numpy as np
import pytest
import torch
from cases import rng_for
from numpy.testing import assert_allclose, assert_array_equal

import convfy
from convfy import ConvFY, tasks
from convfy._kernels.cpu.driver import driver_for
from convfy._kernels.cpu.runtime import compiling, elementary, launch, memory, simd
from convfy._kernels.cpu.runtime.memory import address_of, pointer_at


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "log"])
def test_vector_functions_are_accurate(name, dtype):
    function = getattr(elementary, name)

    @numba.njit
    def apply(values):
        vectors = memory.vectors(values)
        for start in range(0, len(values), simd.lanes(vectors)):
            place, count = (
                memory.advance(pointer_at(address_of(values), values), start),
                len(values) - start,
            )
            memory.store(place, count, function(memory.load(place, count, simd.full(vectors, 1.0))))
        return values

    limits = np.finfo(dtype)
    powers = np.r_[np.linspace(np.log(limits.tiny) + 1.01, 0, 40000), np.linspace(-1, 0, 40000)]
    values = (powers if name == "exp" else np.exp(np.r_[powers, -powers])).astype(dtype)
    exact = getattr(np, name)(values.astype(np.longdouble))
    assert_allclose(apply(values.copy()), exact, rtol=3 * limits.eps)
    if name == "exp":
        special = np.array([0, -np.inf, -1e30, np.nan] * 2, dtype)
        assert_array_equal(apply(special), [1, 0, 0, np.nan] * 2)


@pytest.mark.parametrize("task", [None, tasks.CostMatrix(rng_for().random((30, 30)))], ids=type)
def test_threads_and_batch_change_no_bit(task, monkeypatch):
    rng = rng_for("threads")
    scores, labels = rng.normal(size=(40001, 30)), rng.integers(30, size=40001)
    loss = ConvFY(task)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    expected = loss.grad(scores, labels)
    assert_array_equal(loss.grad(scores[77:90], labels[77:90]), expected[77:90])
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    with ThreadPoolExecutor(4) as callers:
        for result in callers.map(lambda _: loss.grad(scores, labels), range(6)):
            assert_array_equal(result, expected)


WORK = """
import os, sys, threading, numpy as np, convfy
def work():
    values = convfy.ConvFY()(np.zeros((200_000, 3)), np.zeros(200_000, int))
    assert abs(values - 1.765279).max() < 1e-6
    assert "numba" in sys.modules
    return sum(thread.name.startswith("convfy") for thread in threading.enumerate())
"""


def run(code, **environment):
    command = [sys.executable, "-c", WORK + code]
    subprocess.run(command, env=os.environ | environment, check=True, timeout=120)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_threads_of_its_own():
    code = "work()\nif os.fork() == 0: os._exit(work() != 1)\nassert os.wait()[1] == 0"
    run(code, OMP_NUM_THREADS="2")


def test_the_limit_of_openmp_is_honoured():
    run("assert work() == 0", OMP_NUM_THREADS="1")


@pytest.mark.skipif(sys.platform != "linux", reason="needs torch's OpenMP runtime")
@pytest.mark.parametrize("limit", [1, 2, 3])
def test_tensors_run_on_as_many_of_torchs_threads_as_it_allows(limit, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(limit)
    driver = driver_for(np.dtype(float))
    with mock.patch.object(driver, "_entry", wraps=driver._entry) as entry:
        ConvFY()(torch.zeros(200_000, 30).double(), torch.zeros(200_000).long())
    entry.assert_called_once()
    _, _, progress, step, rows, _ = entry.call_args.args
    # Each thread claims parts of the rows until it has claimed one past their end.
    assert progress[launch._NEXT_ROW] // step - math.ceil(rows / step) == limit


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_after_torchs_threads_have_run_gets_the_same_result():
    code = """
import signal, torch
scores, labels = torch.from_numpy(np.zeros((200_000, 30))), torch.from_numpy(np.zeros(200_000, int))
def losses():
    return convfy.ConvFY()(scores, labels).numpy()
torch.set_num_threads(2)
expected = losses()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(int((losses() != expected).any()))
assert os.wait()[1] == 0
"""
    run(code)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGINT")
def test_ctrl_c_stops_a_long_call_and_its_threads():
    # The first rows are easy, and the others would take minutes. Ctrl-C comes between the two.
    code = """
import signal, time
from convfy._kernels.cpu.runtime.launch import RowKernel
rng = np.random.default_rng(0)
loss = convfy.ConvFY(convfy.tasks.CostMatrix(1 - np.eye(600) + rng.random((600, 600)) / 100), 30)
scores, labels = rng.normal(size=(40_000, 600)) / 100, np.zeros(40_000, int)
scores[:16, 0] = 100
values, launch = np.full(40_000, np.nan), RowKernel.__call__

def launch_into_values(kernel, arguments, *others):
    return launch(kernel, (*arguments[:3], values, *arguments[4:]), *others)

def press_ctrl_c():
    while np.isnan(values[0]):
        time.sleep(0.001)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

RowKernel.__call__ = launch_into_values
threading.Thread(target=press_ctrl_c, daemon=True).start()
try:
    loss(scores, labels)
except KeyboardInterrupt:
    RowKernel.__call__, at_ctrl_c = launch, values.copy()
else:
    sys.exit("the call ended by itself")
assert np.isfinite(loss(scores[:1], [0]))
convfy._arrays.threads._pool().shutdown()  # this waits for any thread that is still at work
assert np.array_equal(values, at_ctrl_c, equal_nan=True)
assert np.isfinite(values).sum() < 1000  # the threads gave up in the middle of their parts
"""
    run(code, OMP_NUM_THREADS="2")


@pytest.mark.parametrize("library", ["numpy", pytest.param("torch", marks=pytest.mark.full)])
def test_a_kernel_that_cannot_compile_gives_one_warning_and_the_array_code(library):
    code = f"""
import warnings
with warnings.catch_warnings(record=True, action="always") as caught:
    work()
    assert convfy.ConvFY(convfy.tasks.CostMatrix([[0, 1], [5, 0]])).predict([0.5, 0]) == 1
    if {library == "torch"}:
        import torch
        from convfy.torch import conv_fy_loss
        scores = torch.zeros(2, 3, requires_grad=True)
        conv_fy_loss(scores, torch.tensor([0, -100])).backward()
        assert torch.allclose(scores.grad[0], torch.tensor([-2, 1, 1]) / 3)
assert ["NUMBA_DISABLE_JIT" in str(it.message) for it in caught] == [True], caught
"""
    run(code, NUMBA_DISABLE_JIT="1")


def _add_one(number):
    return number + 1


def test_a_cut_or_empty_cache_file_is_compiled_again(tmp_path):
    with mock.patch.object(numba.config, "CACHE_DIR", str(tmp_path)):
        for pattern, share in itertools.product(["*.nbi", "*.nbc"], [0, 0.5]):
            compiling.compiled(_add_one, (numba.int64,), _add_one)
            (file,) = tmp_path.rglob(pattern)
            os.truncate(file, int(share * file.stat().st_size))
            assert compiling.compiled(_add_one, (numba.int64,), _add_one)(1) == 2
            assert compiling.compiled(_add_one, (numba.int64,), _add_one).stats.cache_hits


def test_a_function_compiles_where_no_folder_takes_its_cache():
    names = {"__name__": "without_a_file"}
    exec("def add_one(number): return number + 1", names)
    assert compiling.compiled(names["add_one"], (numba.int64,), _add_one)(1) == 2


@pytest.mark.full
def test_it_runs_where_no_cache_can_be_written(tmp_path):
    # A file in place of each cache folder blocks writing, even for root.
    package = tmp_path / "convfy"
    skipped = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(convfy.__file__).parent, package, ignore=skipped)
    for module in list(package.rglob("__init__.py")):
        (blocker := module.parent / "__pycache__").touch()
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocker / "x"))
    code = f"work(); assert convfy.__file__.startswith({str(tmp_path)!r})"
    run(code, PYTHONPATH=str(tmp_path), **folders)


def test_the_kernels_run_from_a_zip(tmp_path):
    source = Path(convfy.__file__).parents[1]
    with zipfile.ZipFile(archive := tmp_path / "packages.zip", "w") as packages:
        for module in (source / "convfy").rglob("*.py"):
            packages.write(module, module.relative_to(source))
    code = "work(); assert '.zip' in convfy.__file__"
    run(code, PYTHONPATH=str(archive), PYTHONWARNINGS="error", XDG_CACHE_HOME=str(tmp_path))


def test_a_second_process_loads_the_cache():
    ConvFY()(np.zeros((2, 3)), [0, 0])
    run(
        "work(); from convfy._kernels.cpu.driver import driver_for\n"
        "assert driver_for(np.dtype(float)).compiled.stats.cache_hits"
    )
