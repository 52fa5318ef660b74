"""A saved model or adapter loads with its layer, or fails naming convfy."""

import copy
import json
import subprocess
import sys

import peft
import pytest
import torch
import transformers as hf
from tiny_models import batch_for, take_steps, tiny
from torch.testing import assert_close

from convfy import ConvFY, tasks
from convfy.torch import ConvFYLayer
from convfy.transformers import attach, restore
from convfy.transformers._layer import LAYER_NAME

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

NAME, TASK = "BertForSequenceClassification", tasks.CostMatrix([[0, 1, 1], [2, 0, 1], [9, 4, 0]])
BATCH, Auto = batch_for(NAME), hf.AutoModelForSequenceClassification


def half_warm(model):
    return take_steps(attach(model, TASK, strength=4, warmup_steps=4), BATCH, 2)


def probabilities(model):
    return model.eval()(BATCH["input_ids"]).logits.softmax(1)


def from_config_and_weights(model, config):
    built = type(model)(config)
    built.load_state_dict(model.state_dict())
    return built


LOADERS = {
    "auto": lambda model, folder: Auto.from_pretrained(folder),
    "own class": lambda model, folder: getattr(hf, NAME).from_pretrained(folder),
    "attached class": lambda model, folder: restore(type(model).from_pretrained(folder)),
    "attached again": lambda model, folder: attach(Auto.from_pretrained(folder), TASK, strength=4),
    "device map": lambda model, folder: Auto.from_pretrained(folder, device_map="auto"),
    "offloaded": lambda model, folder: Auto.from_pretrained(
        folder,
        device_map={"bert": "disk", "dropout": "cpu", "classifier": "cpu", LAYER_NAME: "cpu"},
        offload_folder=folder / "disk",
    ),
    "config": lambda model, folder: from_config_and_weights(model, copy.deepcopy(model.config)),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_a_saved_model_has_the_layer_once(loader, tmp_path):
    model, plain = half_warm(tiny(NAME)), tiny(NAME)
    plain.load_state_dict(model.state_dict(), strict=False)
    model.save_pretrained(tmp_path)
    loaded = LOADERS[loader](model, tmp_path)
    expected = ConvFY(TASK, 2).predict_proba((1 + 8**0.5) * plain(BATCH["input_ids"]).logits)
    assert_close(probabilities(loaded), expected)
    assert (loaded.config.model_type, loaded.config.convfy) == ("bert", model.config.convfy)


def test_loading_reports_no_stray_key(tmp_path):
    half_warm(tiny(NAME)).save_pretrained(tmp_path)
    _, report = Auto.from_pretrained(tmp_path, dtype=torch.bfloat16, output_loading_info=True)
    assert not any(report.values())


def test_loaded_settings_are_the_ones_that_are_saved(tmp_path):
    model = half_warm(tiny(NAME))
    other = attach(tiny(NAME), tasks.CostMatrix(1 - torch.eye(3)), strength=16, score_scale=2)
    other.load_state_dict(model.state_dict())
    assert other.config.convfy == model.config.convfy
    other.save_pretrained(tmp_path)
    assert_close(probabilities(Auto.from_pretrained(tmp_path)), probabilities(model))


def test_another_head_starts_without_the_layer(tmp_path):
    half_warm(tiny(NAME)).save_pretrained(tmp_path / "classifier")
    backbone = hf.AutoModel.from_pretrained(tmp_path / "classifier")
    backbone.save_pretrained(tmp_path / "backbone")
    assert not hasattr(backbone, LAYER_NAME)
    assert not hasattr(Auto.from_pretrained(tmp_path / "backbone"), LAYER_NAME)
    options = {"num_labels": 5, "ignore_mismatched_sizes": True}
    assert not hasattr(Auto.from_pretrained(tmp_path / "classifier", **options), LAYER_NAME)


def adapted(folder):
    tiny(NAME).save_pretrained(folder / "base")
    base = Auto.from_pretrained(str(folder / "base"))
    return peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))


ADAPTER_LOADERS = {
    "peft": lambda folder: restore(peft.PeftModel.from_pretrained(tiny(NAME), folder)),
    "into attached": lambda folder: peft.PeftModel.from_pretrained(attach(tiny(NAME)), folder),
    "auto peft": peft.AutoPeftModelForSequenceClassification.from_pretrained,
    "auto": Auto.from_pretrained,
    "merged": lambda folder: peft.PeftModel.from_pretrained(tiny(NAME), folder).merge_and_unload(),
}


@pytest.mark.parametrize("loader", ADAPTER_LOADERS)
def test_an_adapter_carries_the_record(loader, tmp_path):
    model = half_warm(adapted(tmp_path))
    model.save_pretrained(tmp_path / "adapter")
    loaded = ADAPTER_LOADERS[loader](str(tmp_path / "adapter"))
    assert_close(probabilities(loaded), probabilities(model))
    loaded.save_pretrained(tmp_path / "again")
    assert_close(probabilities(Auto.from_pretrained(tmp_path / "again")), probabilities(model))


@pytest.mark.parametrize("order", ["attach first", "load first"])
def test_an_adapter_without_a_record_needs_the_settings(order, tmp_path):
    plain = adapted(tmp_path).eval()
    plain.save_pretrained(folder := tmp_path / "adapter")

    def load(**options):
        if order == "attach first":
            return peft.PeftModel.from_pretrained(attach(tiny(NAME), TASK, **options), folder)
        model = peft.PeftModel.from_pretrained(tiny(NAME), folder, is_trainable=True)
        return attach(model, TASK, **options)

    with pytest.raises(ValueError, match="score_scale=1, warmup_steps=0"):
        load()
    expected = ConvFY(TASK).predict_proba(plain(BATCH["input_ids"]).logits)
    assert_close(probabilities(load(score_scale=1, warmup_steps=0)), expected)


WITHOUT_CONVFY = """
import peft, pytest, sys, transformers
Auto = transformers.AutoModelForSequenceClassification
for folder in ("model", "adapter"):
    for load in (Auto.from_pretrained, lambda it: transformers.pipeline("text-classification", it)):
        with pytest.raises((KeyError, ValueError), match="convfy"):
            load(folder)
with pytest.raises((KeyError, ValueError), match="convfy"):
    peft.PeftModel.from_pretrained(Auto.from_pretrained("base"), "adapter")
assert "convfy" not in sys.modules
"""


def test_loading_without_convfy_fails_by_its_name(tmp_path):
    half_warm(tiny(NAME)).save_pretrained(tmp_path / "model")
    half_warm(adapted(tmp_path)).save_pretrained(tmp_path / "adapter")
    subprocess.run([sys.executable, "-c", WITHOUT_CONVFY], cwd=tmp_path, check=True)


def test_format_1_restores_as_it_was(tmp_path):
    plain = tiny(NAME)
    plain.add_module(LAYER_NAME, ConvFYLayer(tasks.Reject(0.2), strength=2))
    plain.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    task = {"kind": "Reject", "value": {"cost": 0.2, "n_classes": None}}
    config["convfy"] = {"format": 1, "task": task, "strength": 2.0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = ConvFY(tasks.Reject(0.2), 2).predict_proba(plain(BATCH["input_ids"]).logits)
    assert_close(probabilities(restore(Auto.from_pretrained(tmp_path))), expected)
    again = attach(Auto.from_pretrained(tmp_path), tasks.Reject(0.2), strength=2)
    assert_close(probabilities(again), expected)
    resumed = attach(tiny(NAME), tasks.Reject(0.2))
    resumed.load_state_dict(plain.state_dict())
    assert_close(probabilities(resumed), expected)


@pytest.mark.parametrize("order", ["attach first", "adapter first", "loaded", "trained base"])
def test_without_its_adapter_a_model_is_as_it_was(order, tmp_path):
    base = half_warm(tiny(NAME)) if order == "trained base" else tiny(NAME)
    expected = probabilities(base)
    if order == "attach first":
        attach(base, TASK, strength=4, warmup_steps=4)
    model = half_warm(peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS")))
    if order == "loaded":
        model.save_pretrained(tmp_path)
        model = peft.PeftModel.from_pretrained(tiny(NAME), tmp_path)
    tuned = probabilities(model)
    with model.disable_adapter():
        assert_close(probabilities(model), expected)
    assert_close(probabilities(model), tuned)
    assert getattr(model.unload(), LAYER_NAME).strength == (2 if order == "trained base" else 0)


def test_adapters_with_different_losses_are_not_mixed(tmp_path):
    adapted(tmp_path).save_pretrained(tmp_path / "plain")
    half_warm(adapted(tmp_path)).save_pretrained(tmp_path / "half")
    take_steps(half_warm(adapted(tmp_path)), BATCH, 2).save_pretrained(tmp_path / "whole")
    for first, second in [("plain", "half"), ("half", "plain"), ("half", "whole")]:
        model = peft.PeftModel.from_pretrained(tiny(NAME), tmp_path / first)
        expected = probabilities(model)
        with pytest.raises(ValueError, match="this adapter"):
            model.load_adapter(tmp_path / second, "other")
        model.load_adapter(tmp_path / first, "same")
        assert_close(probabilities(model), expected)


def test_a_config_that_is_saved_alone_keeps_the_mark(tmp_path):
    model = half_warm(tiny(NAME))
    model.save_pretrained(tmp_path)
    for config in (model.config, hf.AutoConfig.from_pretrained(tmp_path)):
        config.save_pretrained(tmp_path)
        assert_close(probabilities(Auto.from_pretrained(tmp_path)), probabilities(model))


def test_a_shared_config_passes_nothing_on(tmp_path):
    config = half_warm(tiny(NAME)).config
    Auto.from_config(config).save_pretrained(tmp_path)
    assert "convfy" not in (tmp_path / "config.json").read_text()
    assert attach(Auto.from_config(config), TASK, strength=16).config.convfy["step"] == 0
