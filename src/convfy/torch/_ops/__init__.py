"""Connecting kernels to eager autograd, `torch.func`, `torch.compile` and `torch.export`."""
