"""The record in a saved config, of a model or of a PEFT adapter.

Without the layer such a model would give wrong probabilities. So its saved type is "convfy", which
transformers and PEFT refuse by that name, and the record keeps the real one. Neither library has a
hook for this, so `mark_saved_configs` wraps the methods that write and read those files.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from inspect import getattr_static
from pathlib import Path
from typing import Any

import transformers
from transformers.utils.import_utils import is_peft_available
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME, find_adapter_config_file

KEY = "convfy"
"""The record's key in a config, and the type that marks a file."""
_SAVED_AS = "saved_as"
"""A saved record's key for the real type, and for the number of labels."""

_NO_MODEL: dict[str, Any] = {}
_saving: ContextVar[dict[str, Any] | None] = ContextVar("saving", default=_NO_MODEL)


def wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method by one that calls `wrapper(method, self, ...)`."""
    member = getattr_static(owner, name)
    method = getattr(member, "__func__", member)

    @wraps(method)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(method, *arguments, **options)

    setattr(owner, name, classmethod(wrapped) if isinstance(member, classmethod) else wrapped)


@contextmanager
def saving(record: dict[str, Any] | None) -> Iterator[None]:
    """Give the configs that are written meanwhile the record of the model that is being saved."""
    token = _saving.set(record)
    try:
        yield
    finally:
        _saving.reset(token)


def mark_saved_configs() -> None:
    """Make transformers, and PEFT if it is installed, write and read marked configs."""
    config = transformers.PreTrainedConfig
    wrap(config, "save_pretrained", partial(_write, "config.json", "model_type"))
    wrap(config, "get_config_dict", _read_model_config)
    if is_peft_available():
        from peft.config import PeftConfigMixin

        write = partial(_write, ADAPTER_CONFIG_NAME, "peft_type")
        wrap(PeftConfigMixin, "save_pretrained", write)
        wrap(PeftConfigMixin, "from_json_file", _read_adapter_config)


def has_format_1(record: Any) -> bool:
    """Tell whether a record is of the format whose files are not marked."""
    return isinstance(record, dict) and record.get("format") == 1


def was_saved_by(model: Any) -> bool:
    """Tell whether the model's config comes from a marked file of a model with this very head."""
    record = getattr(model.config, KEY, None)
    if not (isinstance(record, dict) and _SAVED_AS in record):
        return False
    is_same_class = record.get("class") in [kind.__name__ for kind in type(model).__mro__]
    return is_same_class and record[_SAVED_AS].get("num_labels") == model.config.num_labels


def record_of_adapter(path: Any, options: dict[str, Any]) -> dict[str, Any] | None:
    """Return the record of the adapter in a folder or on the hub, if it has one."""
    names = "subfolder", "revision", "token", "cache_dir", "local_files_only"
    hub_options = {name: options[name] for name in names if options.get(name)}
    file = find_adapter_config_file(path and str(path), **hub_options)
    return json.loads(Path(file).read_bytes()).get(KEY) if file else None


def _write(
    name: str,
    type_key: str,
    save: Any,
    config: Any,
    save_directory: Any,
    *rest: Any,
    **options: Any,
) -> None:
    save(config, save_directory, *rest, **options)
    record, own = _saving.get(), getattr(config, KEY, None)
    if record is _NO_MODEL:  # a config that is saved alone
        record = own
    if (record is None and own is None) or has_format_1(record or own):
        return
    path = Path(save_directory, name)
    content = json.loads(path.read_bytes())
    content.pop(KEY, None)  # a model without the layer can share an attached one's config
    if record is not None:
        saved_as = {"type": content[type_key], "num_labels": getattr(config, "num_labels", None)}
        content |= {type_key: KEY, KEY: record | {_SAVED_AS: saved_as}}
    path.write_text(json.dumps(content, indent=2) + "\n")


def _unmarked(content: dict[str, Any], type_key: str) -> dict[str, Any]:
    if content.get(type_key) != KEY:
        return content
    try:
        return content | {type_key: content[KEY][_SAVED_AS]["type"]}
    except (LookupError, TypeError) as error:
        raise ValueError(
            f"the entry 'convfy' of the model's config is damaged: {content.get(KEY)!r:.300}"
        ) from error


def _read_model_config(read: Any, *arguments: Any, **options: Any) -> Any:
    content, unused = read(*arguments, **options)
    return _unmarked(content, "model_type"), unused


def _read_adapter_config(read: Any, *arguments: Any, **options: Any) -> Any:
    content = _unmarked(read(*arguments, **options), "peft_type")
    return {key: it for key, it in content.items() if key != KEY}
