import gc
import os
from unittest import mock

import jax
import torch


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, default=200, help="the size of the differential test")
    parser.addoption("--first-case", type=int, default=0, help="the seed of its first case")


# The frameworks hold millions of objects, which the collector would keep visiting.
gc.set_threshold(100_000, 20, 100)

# Triton reads this once, when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# The laws are checked in float64. Tests of JAX's float32 default switch this off for themselves.
jax.config.update("jax_enable_x64", True)
# The inputs are tiny, so compiling takes far longer than running.
jax.config.update("jax_disable_most_optimizations", True)
# Two devices show whether a sharded batch works, and stays where it is.
jax.config.update("jax_num_cpu_devices", 2)

# XLA's older code generator, which later versions drop, compiles in half the time. The flags are
# read once, so the programs that tests start still get the default one.
if jax.__version_info__ < (0, 11):
    flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    with mock.patch.dict(os.environ, XLA_FLAGS=f"{os.environ.get('XLA_FLAGS', '')} {flags}"):
        jax.numpy.ones(2).sum()
