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
os.environ["XLA_FLAGS"] = (
    "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
)
