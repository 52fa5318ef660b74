"""What `score_scale` costs: each call's time with "auto", over the same call on scaled scores.

Usage: python benchmarks/score_scale.py
"""

from functools import partial

import jax
import torch
from timing import keep_freed_memory, print_header, print_row, ratio, side_by_side

from convfy import ConvFY
from convfy.jax import conv_fy_loss
from convfy.torch import ConvFYLayer, ConvFYLoss

AUTO = 3  # at strength 1


def calls(scores, labels, scale):
    criterion, layer = ConvFYLoss(score_scale=scale), ConvFYLayer(score_scale=scale)
    leaf, on_jax = scores.clone().requires_grad_(), jax.numpy.asarray(scores.numpy())
    step = jax.jit(jax.grad(lambda it: conv_fy_loss(it, labels.numpy(), score_scale=scale).mean()))
    return {
        "torch loss": lambda: torch.autograd.grad(criterion(leaf, labels), leaf),
        "predict_proba": partial(criterion.predict_proba, scores),
        "layer and cross-entropy": lambda: torch.autograd.grad(
            torch.nn.functional.cross_entropy(layer(leaf), labels), leaf
        ),
        "NumPy": partial(ConvFY(score_scale=scale).value_and_grad, scores.numpy(), labels.numpy()),
        "JAX": lambda: step(on_jax).block_until_ready(),
    }


def main():
    keep_freed_memory()
    for count, shape in enumerate([(32, 10), (4096, 77), (256, 32000)]):
        scores, labels = torch.randn(shape), torch.randint(shape[1], shape[:1])
        scaled, plain = calls(scores, labels, "auto"), calls(AUTO * scores, labels, 1)
        if not count:
            print_header("rows x classes", *plain)
        times = (side_by_side({"auto": scaled[it], "1": plain[it]}, 21) for it in plain)
        print_row("{} x {}".format(*shape), *(f"{ratio(it, 'auto', '1'):.2f}" for it in times))


if __name__ == "__main__":
    main()
