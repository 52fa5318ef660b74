"""The optimal mixture of each task, as array code for NumPy, torch and JAX."""
