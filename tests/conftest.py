import os

import jax
import torch

# Triton reads this once, when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# The laws are checked in float64. Tests of JAX's float32 default switch this off for themselves.
jax.config.update("jax_enable_x64", True)
# The inputs are tiny, so compiling takes far longer than running.
jax.config.update("jax_disable_most_optimizations", True)
# Two devices show whether a sharded batch works, and stays where it is.
jax.config.update("jax_num_cpu_devices", 2)
