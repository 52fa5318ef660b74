"""Triton kernels, for GPUs."""
