"""The loss inside a Hugging Face model, so that all that is built on its logits stays right.

Importing this lets transformers and PEFT load the models and adapters that were saved with it.
"""

from convfy.transformers._attaching import attach, restore
from convfy.transformers._evaluation import compute_metrics
from convfy.transformers._loading import restore_on_loading as _restore_on_loading

__all__ = ["attach", "compute_metrics", "restore"]

_restore_on_loading()
