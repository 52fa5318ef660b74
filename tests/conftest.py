import jax

# The laws are checked in float64. Tests of JAX's float32 default switch this off for themselves.
jax.config.update("jax_enable_x64", True)
# The inputs are tiny, so compiling takes far longer than running.
jax.config.update("jax_disable_most_optimizations", True)
