"""The loss for PyTorch, as a replacement for cross-entropy."""

from convfy.torch.checkpoints import allow_in_checkpoints
from convfy.torch.functional import conv_fy_loss
from convfy.torch.module import ConvFYLoss
from convfy.torch.trainer import trainer_loss

__all__ = ["ConvFYLoss", "conv_fy_loss", "trainer_loss"]

allow_in_checkpoints()
