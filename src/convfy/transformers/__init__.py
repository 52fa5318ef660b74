"""The loss inside a Hugging Face model, so that all that is built on its logits stays right."""

from convfy.transformers._attaching import attach, restore
from convfy.transformers._evaluation import compute_metrics

__all__ = ["attach", "compute_metrics", "restore"]
