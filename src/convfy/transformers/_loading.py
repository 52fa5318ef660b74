"""Putting the layer back when a model or an adapter is loaded, and saving it with an adapter."""

from typing import Any

import transformers
from transformers.utils.import_utils import is_peft_available

from convfy.transformers import _files as files
from convfy.transformers._attaching import NO_RECORD, UNRECORDED_ADAPTER, install, restore
from convfy.transformers._heads import unwrapped
from convfy.transformers._layer import LAYER_NAME, Warmup


def restore_on_loading() -> None:
    """Wrap the methods of transformers and PEFT that build, load and save a model."""
    files.mark_saved_configs()
    files.wrap(transformers.PreTrainedModel, "post_init", _after_building)
    if is_peft_available():
        from peft import PeftModel

        files.wrap(PeftModel, "save_pretrained", _save_adapter)
        files.wrap(PeftModel, "load_adapter", _load_adapter)
        files.wrap(transformers.PreTrainedModel, "load_adapter", _load_adapter)


def _after_building(post_init: Any, model: Any) -> None:
    post_init(model)
    if files.was_saved_by(model):
        restore(model)


def _save_adapter(save: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    if not hasattr(inner := unwrapped(model), LAYER_NAME):
        return save(model, *arguments, **options)
    with files.saving(getattr(inner, LAYER_NAME).warmup.record, inner):
        return save(model, *arguments, **options)


def _load_adapter(load: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    path = arguments[0] if arguments else options.get("model_id") or options.get("peft_model_id")
    hub_options = getattr(options.get("load_config"), "download_kwargs", None) or {}
    record = files.record_of_adapter(
        path, hub_options | options | (options.get("adapter_kwargs") or {})
    )
    inner = unwrapped(model)
    layer = getattr(inner, LAYER_NAME, None)
    if record is None and layer is not None and layer.has_default_warmup:
        raise ValueError(NO_RECORD)
    warmup = None if record is None else Warmup.from_record(record)
    result = load(model, *arguments, **options)
    if warmup is None:
        setattr(inner, UNRECORDED_ADAPTER, True)
    else:
        install(inner, warmup)
    return result
