"""The loss for PyTorch, as a replacement for cross-entropy."""

from convfy.torch._checkpoints import allow_in_checkpoints
from convfy.torch._functional import conv_fy_loss
from convfy.torch._linear import LinearConvFYLoss, linear_conv_fy_loss
from convfy.torch._modules import ConvFYLayer, ConvFYLoss
from convfy.torch._trainer import trainer_loss

__all__ = [
    "ConvFYLayer",
    "ConvFYLoss",
    "LinearConvFYLoss",
    "conv_fy_loss",
    "linear_conv_fy_loss",
    "trainer_loss",
]

allow_in_checkpoints()
