"""The defaults of `attach`: nothing changes before training, and no trainer passes the layer by."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers as hf
import trl
from tiny_models import CONFIGS, arguments_for, batch_for, rows_of, take_steps, tiny
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from convfy import tasks
from convfy.torch import conv_fy_loss, trainer_loss
from convfy.transformers import attach

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

NAME, TASK = "LlamaForSequenceClassification", tasks.Reject(0.4)
BATCH = batch_for(NAME) | {"labels": torch.tensor([0, 2, 1, 1])}


def by_hand(strengths, scales):
    """Train a plain model with the loss itself, at one strength and scale for each step."""
    model = tiny(NAME)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for strength, scale in zip(strengths, scales, strict=True):
        optimizer.zero_grad()
        scores = scale * model(BATCH["input_ids"]).logits
        conv_fy_loss(scores, BATCH["labels"], TASK, strength=strength).backward()
        optimizer.step()
    return list(model.parameters())


@pytest.mark.parametrize("name", [NAME, "GPT2LMHeadModel", "BertForQuestionAnswering"])
@pytest.mark.parametrize("scale", ["auto", 4])
def test_no_output_changes_until_the_model_trains(name, scale):
    plain, batch = tiny(name).bfloat16(), batch_for(name)
    model = attach(copy.deepcopy(plain), TASK, strength=16, score_scale=scale)
    model.train()(**batch)
    take_steps(tiny(name), batch)  # another model's optimizer
    model.eval()(**batch).loss.backward()
    assert_close(model(**batch)[:2], plain(**batch)[:2], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("scale", "scales"), [("auto", [1, 1 + 8**0.5, 5, 5]), (2, [1, 1.5, 2, 2])]
)
def test_the_strength_and_the_scale_rise_in_a_line(scale, scales):
    model = attach(tiny(NAME), TASK, strength=4, score_scale=scale, warmup_steps=2)
    take_steps(model, BATCH, 4, 0.01)
    assert_close(list(model.parameters()), by_hand([0, 2, 4, 4], scales))


@pytest.mark.parametrize("habit", ["copy", "two optimizers", "recomputed", "reentrant", "compiled"])
def test_each_step_counts_once(habit):
    model = attach(tiny(NAME), TASK, strength=4, warmup_steps=8)
    model = copy.deepcopy(model) if habit == "copy" else model
    graphs, weights = [], list(model.parameters())
    parts = [weights[:2], weights[2:]] if habit == "two optimizers" else [weights]
    optimizers = [torch.optim.SGD(it, 0.01) for it in parts]

    def loss(_):
        return model(**BATCH).loss

    if habit == "compiled":
        loss = torch.compile(loss, fullgraph=True, backend=lambda it, _: graphs.append(it) or it)
    for _ in range(10):
        model.zero_grad()
        given = torch.ones((), requires_grad=True)
        is_recomputed = habit in ("recomputed", "reentrant")
        value = (
            checkpoint(loss, given, use_reentrant=habit == "reentrant")
            if is_recomputed
            else loss(given)
        )
        value.backward()
        for optimizer in optimizers:
            optimizer.step()
    strengths = [min(step / 2, 4) for step in range(10)]
    assert_close(weights, by_hand(strengths, [1 + 2 * it**0.5 for it in strengths]))
    assert len(graphs) <= 3


def trained(folder, adapter=False, resume=None, **options):
    model = attach(tiny(NAME), TASK, strength=4, warmup_steps=4)
    if adapter:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
    defaults = {"max_steps": 6, "learning_rate": 0.01, "max_grad_norm": 0, "save_steps": 2}
    arguments = arguments_for(folder, **defaults | options)
    trainer = hf.Trainer(model, arguments, train_dataset=rows_of(BATCH))
    trainer.model_accepts_loss_kwargs = False  # this head takes the count of labels, and ignores it
    trainer.train(resume)
    return model


SIX_STEPS = [0, 1, 2, 3, 4, 4], [1, 3, 1 + 8**0.5, 1 + 12**0.5, 5, 5]


@pytest.mark.parametrize("adapter", [False, True])
def test_a_checkpoint_resumes_with_accumulation_and_recomputation(adapter, tmp_path):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    options |= {"activation_checkpointing": True, "save_strategy": "steps"}
    whole = trained(tmp_path, adapter, **options)
    resumed = trained(tmp_path / "again", adapter, str(tmp_path / "checkpoint-2"), **options)
    assert_close(list(resumed.parameters()), list(whole.parameters()), rtol=0, atol=0)
    if not adapter:
        assert_close(list(whole.parameters()), by_hand(*SIX_STEPS))


TWO_PROCESSES = """
from test_warmup import *
options = {"per_device_train_batch_size": 2, "save_strategy": "steps", "ddp_backend": "gloo"}
for resume in (None, "checkpoint-2"):
    torch.distributed.is_initialized() and torch.distributed.barrier()
    assert_close(list(trained(".", resume=resume, **options).parameters()), by_hand(*SIX_STEPS))
assert torch.distributed.get_world_size() == 2
"""


@pytest.mark.full
def test_two_processes_count_and_resume_alike(tmp_path):
    (tmp_path / "train.py").write_text(TWO_PROCESSES)
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += ["--local-addr=127.0.0.1", "train.py"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}, check=True)


def test_attaching_again_keeps_a_trained_model_as_it_is():
    model = take_steps(attach(tiny(NAME), TASK, strength=4, warmup_steps=4), BATCH, 2)
    expected = model(**BATCH).logits
    for options in ({}, {"warmup_steps": 4}):
        assert_close(attach(model, TASK, strength=4, **options)(**BATCH).logits, expected)
    with pytest.raises(ValueError, match="pass warmup_steps"):
        attach(model, TASK, strength=16)


def words():
    vocabulary = {str(index): index for index in range(11)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="0", bos_token="1", eos_token="2"
    )


def trl_step(kind, model, folder, rows, **options):
    config = getattr(trl, f"{kind}Config")
    arguments = arguments_for(folder, config, max_steps=1, bf16=False, max_grad_norm=0)
    data = datasets.Dataset.from_list(rows)
    trainer = getattr(trl, f"{kind}Trainer")
    trainer(model, args=arguments, train_dataset=data, processing_class=words(), **options).train()


TOKENS = batch_for("LlamaForCausalLM")["input_ids"]
TEXTS = [{"input_ids": row} for row in TOKENS.tolist()]


@pytest.mark.parametrize("trains", ["all", "lora", "head", "preferences"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_trl_raises_at_the_first_step(trains, tmp_path):
    model = attach(tiny("LlamaForCausalLM"))
    kind, rows, options = "SFT", TEXTS, {}
    model.model.requires_grad_(trains != "head")
    if trains == "lora":
        options["peft_config"] = peft.LoraConfig(task_type="CAUSAL_LM")
    if trains == "preferences":
        kind, rows = "DPO", [{"prompt": "3 4 ", "chosen": "5 6", "rejected": "7 8"}] * 2
        options["ref_model"] = tiny("LlamaForCausalLM")
    with pytest.raises(RuntimeError, match=r"did not go through it.*compute_loss_func"):
        trl_step(kind, model, tmp_path, rows, **options)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_trl_trains_with_the_setting_that_the_error_names(tmp_path):
    plain = tiny("LlamaForCausalLM")
    model = attach(copy.deepcopy(plain), TASK, strength=4, warmup_steps=0)
    loss = trainer_loss(strength=0, shift_labels=True)
    trl_step("SFT", model, tmp_path, TEXTS, compute_loss_func=loss)
    scores = 5 * plain(TOKENS).logits[:, :-1]
    conv_fy_loss(scores, TOKENS[:, 1:], TASK, strength=4, dim=-1).backward()
    expected = [it - 0.1 * it.grad for it in plain.parameters()]
    assert_close(list(model.parameters()), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_fused_loss_in_place_of_forward_raises(compiled):
    """This is what `use_liger_kernel=True` does to a model, with kernels that need a GPU."""
    model = attach(tiny("LlamaForCausalLM"))

    def fused(input_ids, labels):
        scores = model.model(input_ids)[0] @ model.lm_head.weight.T
        return torch.nn.functional.cross_entropy(scores.mT, labels)

    model.forward = torch.compile(fused, backend="eager", fullgraph=True) if compiled else fused
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(RuntimeError, match="use_liger_kernel"):
        optimizer.step(model(TOKENS, TOKENS).backward())


def test_prefix_tuning_of_an_encoder_raises():
    name = "BertForSequenceClassification"
    config = peft.PrefixTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
    model = peft.get_peft_model(attach(tiny(name)), config)
    with pytest.raises(RuntimeError, match="prefix tuning"):
        take_steps(model, batch_for(name))


@pytest.mark.parametrize("name", CONFIGS)
def test_every_model_warms_up(name):
    model = take_steps(attach(tiny(name), strength=4, warmup_steps=4), batch_for(name), 2)
    assert model.config.convfy["step"] == 2


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "BertForSequenceClassification"])
def test_a_head_that_is_loaded_trained_keeps_its_scale(name, tmp_path):
    def default_scale(**options):
        return attach(getattr(hf, name).from_pretrained(tmp_path, **options)).config.convfy[
            "score_scale"
        ]

    take_steps(tiny(name), batch_for(name)).save_pretrained(tmp_path)
    assert default_scale() == 1
    if "Bert" in name:
        assert default_scale(num_labels=5, ignore_mismatched_sizes=True) == "auto"
        tiny(name).bert.save_pretrained(tmp_path)
        assert default_scale() == "auto"


@pytest.mark.parametrize("name", ["BertForSequenceClassification", "BertForQuestionAnswering"])
@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.each_value
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler hides its own from users
def test_a_compiled_classifier_trains_alike(name, whole):
    eager, model = (attach(tiny(name), TASK, strength=4, warmup_steps=2) for _ in range(2))
    take_steps(eager, batch_for(name), 3, 0.01)
    compiled = torch.compile(model, backend="aot_eager") if whole else model
    if not whole:
        model.base_model.compile(backend="aot_eager")
    take_steps(compiled, batch_for(name), 3, 0.01)
    assert_close(list(model.parameters()), list(eager.parameters()))
