"""The Triton kernel against the array code: on a GPU if there is one, else in the interpreter."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from convfy.torch import conv_fy_loss

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytest.importorskip("triton")
# The interpreter computes with NumPy, which warns of the NaN rows.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("size", [2, 100, 8192, 20011])
@pytest.mark.parametrize("strength", [0, 1, 5000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_equals_the_array_code(size, strength, dtype, smoothing):
    torch.manual_seed(size)
    scores = torch.randn(9, size + 1) * torch.tensor([0, 0.1, 3, 30, 1, 1, 1, 1, 1])[:, None]
    scores[4, 1::2] = scores[7] = -torch.inf
    scores[5, 1] = scores[6, 0] = torch.nan
    scores[8, 1] = torch.inf
    scores = scores.to(DEVICE, dtype)[:, :size].requires_grad_()
    labels = torch.tensor([0, 1, size - 1, size // 2, 0, 0, -100, 0, 0], device=DEVICE)
    options = {"strength": strength, "reduction": "none", "label_smoothing": smoothing}
    results = []
    for kernel in ("triton", "array"):
        values = conv_fy_loss(scores, labels, kernel=kernel, **options)
        weights = torch.linspace(1, 2, 9).to(values)
        results.append((values, *torch.autograd.grad(values, scores, weights)))
    assert_close(*results, equal_nan=True)


def test_a_bad_label_gives_nan():
    scores, labels = torch.zeros(3, 4, device=DEVICE), torch.tensor([0, 4, -1], device=DEVICE)
    values = conv_fy_loss(scores, labels, kernel="triton", reduction="none")
    assert values.isnan().tolist() == [False, True, True]


def test_the_kernels_compile_for_a_real_gpu():
    """The interpreter runs Python, so it would miss what Triton's compiler refuses."""
    code = """
import triton
from triton.backends.compiler import GPUTarget
from convfy._kernels.triton import zero_one
for kernel in (zero_one._forward, zero_one._backward):
    for scores, wide in (("*bf16", "*fp32"), ("*fp64", "*fp64")):
        fixed = {"size": 32768, "has_labels": True, "block": 8192}
        kinds = {"scores": scores, "grads": scores, "labels": "*i64", "rows": "i32"}
        kinds |= {"row_stride": "i32", "ignore_index": "i32"} | dict.fromkeys(fixed, "constexpr")
        signature = {name: kinds.get(name, wide) for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature, fixed)
        binary = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 16})
        assert binary.asm["cubin"]
"""
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "0"}, check=True
    )
