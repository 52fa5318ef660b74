"""Putting the layer back when a model or an adapter is loaded, and recording it on saving."""

import copy
from typing import Any

import transformers
from transformers.utils.import_utils import is_peft_available

from convfy.transformers import _files as files
from convfy.transformers._attaching import NO_RECORD, UNRECORDED_ADAPTER, install, restore
from convfy.transformers._heads import unwrapped
from convfy.transformers._layer import LAYER_NAME, AttachedLayer, Warmup


def restore_on_loading() -> None:
    """Wrap the methods of transformers and PEFT that build, load and save a model."""
    files.mark_saved_configs()
    files.wrap(transformers.PreTrainedModel, "post_init", _after_building)
    files.wrap(transformers.PreTrainedModel, "save_pretrained", _save)
    if is_peft_available():
        from peft import PeftModel
        from peft.tuners.tuners_utils import BaseTuner

        files.wrap(PeftModel, "save_pretrained", _save)
        files.wrap(PeftModel, "load_adapter", _load_adapter)
        files.wrap(transformers.PreTrainedModel, "load_adapter", _load_adapter)
        files.wrap(BaseTuner, "inject_adapter", _inject_adapter)
        files.wrap(BaseTuner, "unload", _unload)


def _after_building(post_init: Any, model: Any) -> None:
    post_init(model)
    if files.was_saved_by(model):
        restore(model)


def _save(save: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    layer = getattr(unwrapped(model), LAYER_NAME, None)
    with files.saving(layer.warmup.record if isinstance(layer, AttachedLayer) else None):
        return save(model, *arguments, **options)


def _load_adapter(load: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    given = dict(zip(["model_id", "adapter_name"], arguments, strict=False)) | options
    hub_options = getattr(given.get("load_config"), "download_kwargs", None) or {}
    hub_options = hub_options | given | (given.get("adapter_kwargs") or {})
    path = given.get("model_id") or given.get("peft_model_id")
    record, inner = files.record_of_adapter(path, hub_options), unwrapped(model)
    warmup = None if record is None else Warmup.from_record(record)
    others = getattr(model, "peft_config", {}).keys() - {given.get("adapter_name") or "default"}
    _check_adapter(inner, warmup, has_others=bool(others))
    result = load(model, *arguments, **options)
    if warmup is None:
        setattr(inner, UNRECORDED_ADAPTER, True)
    else:
        install(inner, warmup).takes_unrecorded_adapter = False
    return result


def _check_adapter(model: Any, warmup: Warmup | None, has_others: bool) -> None:
    """A model has one layer, so all of its adapters must have been trained with the same."""
    layer = getattr(model, LAYER_NAME, None)
    if warmup is None:
        if layer is not None and not layer.takes_unrecorded_adapter:
            raise ValueError(NO_RECORD)
        return
    if layer is None or layer.warmup.changes_nothing:
        differs = hasattr(model, UNRECORDED_ADAPTER)
    else:
        differs = not layer.warmup.is_at(warmup)
    if has_others and differs:
        raise ValueError(
            "this adapter was trained with other settings of convfy than the model's other "
            "adapters, and a model has one layer: load it into a model of its own"
        )


def _inject_adapter(inject: Any, tuner: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    is_first = not any(hasattr(part, "base_layer") for part in model.modules())
    if is_first and (layer := getattr(model, LAYER_NAME, None)):
        layer.without_adapter = copy.deepcopy(layer.warmup)
    return inject(tuner, model, *arguments, **options)


def _unload(unload: Any, tuner: Any) -> Any:
    model = unload(tuner)
    vars(model).pop(UNRECORDED_ADAPTER, None)
    if layer := getattr(model, LAYER_NAME, None):
        install(model, copy.deepcopy(layer.without_adapter))
        layer.takes_unrecorded_adapter |= layer.warmup.loss.strength == 0
    return model
