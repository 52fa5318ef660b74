"""`attach` and `restore`, against each model's own loss and against `ConvFYLoss`."""

import copy
import json
import pickle
import subprocess
import sys
from functools import partial

import accelerate
import peft
import pytest
import tokenizers
import torch
import transformers as hf
from tiny_models import BART, CONFIGS, SIZES, TEXT, batch_for, tiny
from torch.nn import functional as F
from torch.testing import assert_close

from convfy import ConvFY, tasks
from convfy import transformers as ours
from convfy.torch import conv_fy_loss
from convfy.transformers import compute_metrics, restore

# The paper's loss from the first step. test_warmup.py has the defaults.
attach = partial(ours.attach, score_scale=1, warmup_steps=0)
TASK = tasks.Reject(0.4)
SHIFTING = ("GPT2", "LlamaForCausal", "Gemma", "Cohere", "Mixtral", "Reformer")


def loss_of_scores(name, model, batch):
    """Compute the loss from an unattached model's scores, by each architecture's definition."""
    outputs, labels = model(**batch), batch.get("labels")

    def loss(scores, labels, dim=-1, **options):
        return conv_fy_loss(scores, labels, TASK, strength=4, dim=dim, **options)

    if "Question" in name:
        ends = [loss(outputs[f"{it}_logits"], batch[f"{it}_positions"]) for it in ("start", "end")]
        return sum(ends) / 2
    if "Segmentation" in name:
        return loss(F.interpolate(outputs.logits, 8, mode="bilinear"), labels, 1, ignore_index=255)
    if "shift_labels" in batch:
        return loss(outputs.logits, batch["shift_labels"])
    if not name.startswith(SHIFTING):
        return loss(outputs.logits, labels)
    router = model.router_aux_loss_coef * outputs.aux_loss if "Mixtral" in name else 0
    return loss(outputs.logits[:, :-1], labels[:, 1:]) + router


def gradients(loss, model):
    weights = [it for it in model.parameters() if it.requires_grad]
    model.zero_grad()
    loss.backward()  # Reformer's reversible layers write to `grad` themselves
    return torch.cat([it.grad.flatten() for it in weights if it.grad is not None])


def assert_same_gradients(found, expected):
    assert expected.abs().max() > 1e-3
    assert_close(found, expected, rtol=0, atol=2e-5 * float(expected.abs().max()))


@pytest.mark.parametrize("name", [*CONFIGS, "shift_labels"])
def test_the_models_own_loss_becomes_this_one(name):
    batch = batch_for(name)
    if name == "shift_labels":
        name, batch["shift_labels"] = "LlamaForCausalLM", batch["labels"].flip(0)
    plain = tiny(name)
    model = attach(copy.deepcopy(plain), TASK, strength=0)
    assert_close(model(**batch).loss, plain(**batch).loss, rtol=0, atol=0)
    outputs = attach(model, TASK, strength=4)(**batch)
    expected = gradients(loss_of_scores(name, plain, batch), plain)
    assert_same_gradients(gradients(outputs.loss, model), expected)
    field, dim = "end_logits" if "Question" in name else "logits", 1 if "Seg" in name else -1
    scores = plain(**batch)[field].movedim(dim, -1)
    assert_close(
        outputs[field].softmax(dim).movedim(dim, -1), ConvFY(TASK, 4).predict_proba(scores)
    )


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("method", ["lora", "prompt"])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_peft(order, method):
    def adapted(model):
        torch.manual_seed(0)
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        if method == "lora":
            options = {"target_modules": ["q_proj", "lm_head"], "init_lora_weights": False}
            config = peft.LoraConfig(task_type="CAUSAL_LM", **options)
        return peft.get_peft_model(model, config).eval()

    name = "LlamaForCausalLM"
    plain, batch = adapted(tiny(name)), batch_for(name)
    model = adapted(attach(tiny(name), TASK, strength=4) if order == "before" else tiny(name))
    model = attach(model, TASK, strength=4) if order == "after" else model
    scores, labels = plain(**batch).logits[:, :-1], batch["labels"]
    labels = labels[:, 1:] if method == "lora" else F.pad(labels, (1, 0), value=-100)
    expected = gradients(conv_fy_loss(scores, labels, TASK, strength=4, dim=-1), plain)
    assert_same_gradients(gradients(model(**batch).loss, model), expected)


def test_label_sets_with_missing_labels():
    name, task = "BertForSequenceClassification", tasks.Hamming(1, [1, 5, 20])
    plain, tokens = tiny(name), batch_for(name)["input_ids"]
    labels = torch.tensor([[0, 1, 1], [1, -100, 0], [0, 0, 0], [-100, 1, 0]]).float()
    model = attach(copy.deepcopy(plain), task)
    expected = conv_fy_loss(plain(tokens).logits, labels, task, reduction="sum") / labels.numel()
    outputs = model(tokens, labels=labels)
    assert_same_gradients(gradients(outputs.loss, model), gradients(expected, plain))
    decisions, present = ConvFY(task).predict(plain(tokens).logits), labels >= 0
    costs = (decisions > labels) + (decisions < labels) * torch.tensor([1.0, 5, 20])
    found = compute_metrics(model)(hf.EvalPrediction(outputs.logits.detach(), labels))
    assert found == pytest.approx({"task_loss": float(costs[present].mean())})


def test_copies_tuples_half_precision_and_the_compiler():
    name = "LlamaForCausalLM"
    plain, batch, model = tiny(name), batch_for(name), attach(tiny(name), strength=4)
    expected = model(**batch)
    dispatched = tiny(name)
    accelerate.hooks.add_hook_to_module(dispatched, accelerate.hooks.AlignDevicesHook("cpu"))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for other in (pickle.loads(pickle.dumps(model)), attach(dispatched, strength=4), compiled):
        assert_close(other(**batch, return_dict=False)[:2], (expected.loss, expected.logits))
    halves = [copy.deepcopy(it).bfloat16()(**batch).logits.argmax(-1) for it in (model, plain)]
    assert_close(*halves)
    assert_close(model(**batch).logits, expected.logits)  # the copy had weights of its own


@pytest.mark.parametrize(
    "name", ["RobertaForTokenClassification", "LlamaForCausalLM", "BertForQuestionAnswering"]
)
def test_the_plain_trainer_reports_the_tasks_loss(name, tmp_path):
    model, batch = attach(tiny(name), TASK), batch_for(name)
    rows = [{key: value[row] for key, value in batch.items()} for row in range(4)]
    arguments = hf.TrainingArguments(
        tmp_path, max_steps=2, report_to=[], use_cpu=True, disable_tqdm=True
    )
    trainer = hf.Trainer(
        model, arguments, train_dataset=rows, compute_metrics=compute_metrics(model)
    )
    trainer.train()
    found = trainer.evaluate(rows)
    plain = tiny(name)
    plain.load_state_dict(model.state_dict(), strict=False)
    outputs = plain(batch["input_ids"])
    if "Question" in name:
        scores = torch.cat([outputs.start_logits, outputs.end_logits])
        labels = torch.cat([batch["start_positions"], batch["end_positions"]])
    else:
        shift = int("Causal" in name)
        scores, labels = outputs.logits[:, : 6 - shift], batch["labels"][:, shift:]
    decisions, labels = ConvFY(TASK).predict(scores)[labels >= 0], labels[labels >= 0]
    answers = decisions < scores.shape[-1]
    expected = torch.where(answers, decisions != labels, 0.4).mean()
    assert found["eval_task_loss"] == pytest.approx(float(expected))
    assert found["eval_coverage"] == pytest.approx(float(answers.double().mean()))


def test_a_pipeline_gives_the_probabilities(tmp_path):
    name, task = (
        "BertForSequenceClassification",
        tasks.CostMatrix([[0, 1, 1], [2, 0, 1], [9, 4, 0]]),
    )
    attach(tiny(name), task, strength=4).save_pretrained(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"no": 3, "yes": 4}, "no"))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words)
    expected = ConvFY(task, 4).predict_proba(tiny(name)(torch.tensor([[4]])).logits[0])
    found = hf.pipeline("text-classification", str(tmp_path), tokenizer=tokenizer)(
        "yes", top_k=None
    )
    assert {it["label"]: it["score"] for it in found} == pytest.approx(
        {f"LABEL_{index}": it for index, it in enumerate(expected.tolist())}, abs=1e-6
    )


SAMPLE = """
import json, torch, transformers, convfy.transformers
model = convfy.transformers.restore(transformers.GPT2LMHeadModel.from_pretrained("."))
torch.manual_seed(0)
def shares(**options):
    start = torch.full((4000, 1), 3)
    tokens = model.generate(start, do_sample=True, max_new_tokens=3, **options)[:, 1:]
    return (tokens.flatten().bincount(minlength=6)[3:6] / tokens.numel()).tolist()
print(json.dumps([shares(), shares(suppress_tokens=[3])]))
"""


@pytest.mark.parametrize("process", ["this", pytest.param("another", marks=pytest.mark.full)])
def test_a_language_model_samples_its_source_after_restoring(process, tmp_path, monkeypatch, capfd):
    model = attach(tiny("GPT2LMHeadModel", initializer_range=0.02))
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 200)
    for _ in range(200):
        tokens = 3 + torch.multinomial(torch.tensor([0.5, 0.3, 0.2]).expand(256, 3), 4, True)
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        schedule.step()
    model.save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path)
    if process == "this":
        exec(SAMPLE, {})
    else:
        subprocess.run([sys.executable, "-c", SAMPLE], check=True)
    found = json.loads(capfd.readouterr().out)
    assert_close(found, [[0.5, 0.3, 0.2], [0.0, 0.6, 0.4]], rtol=0, atol=0.02)


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "T5ForConditionalGeneration"])
def test_greedy_decoding_is_unchanged(name):
    models, tokens = (tiny(name), attach(tiny(name), strength=16)), batch_for(name)["input_ids"]
    assert_close(*(it.generate(tokens, max_new_tokens=12) for it in models))


NAMED = {"id2label": {0: "b", 1: "a", 2: "c"}}
REFUSED = [
    ("BertModel", TEXT, None, "no classifier"),
    ("BertForPreTraining", TEXT, None, "no classifier"),
    ("Wav2Vec2ForCTC", SIZES | {"num_conv_pos_embedding_groups": 1}, None, "no classifier"),
    (
        "XLNetForQuestionAnswering",
        {"vocab_size": 11, "d_model": 16, "n_layer": 1},
        None,
        "one start",
    ),
    ("BertForSequenceClassification", {"num_labels": 1}, None, "regression"),
    (
        "BertForSequenceClassification",
        {"problem_type": "multi_label_classification"},
        None,
        "problem_type",
    ),
    ("BertForSequenceClassification", {}, tasks.TopK(3), "3 labels"),
    ("BertForSequenceClassification", NAMED, tasks.Ordinal(levels=["a", "b", "c"]), "order"),
    ("BartForCausalLM", BART, tasks.Hamming(), "cannot be Hamming"),
]


@pytest.mark.parametrize(
    ("name", "config", "task", "reason"), REFUSED, ids=[it[0] for it in REFUSED]
)
def test_a_model_where_it_cannot_be_right_is_refused_by_name(name, config, task, reason):
    model = tiny(name, **config)
    with pytest.raises(ValueError, match=f"{name}: .*{reason}"):
        attach(model, task)
    if reason == "order":
        with pytest.raises(ValueError, match=reason):
            compute_metrics(model, task)
    with pytest.raises(ValueError, match="records no layer"):
        restore(model)


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: record | {"task": None},
        lambda record: record | {"task": {"kind": "Reject", "value": {"cots": 0.4}}},
        lambda record: record | {"task": {"kind": "Reject", "value": None}},
        lambda record: record | {"strength": None},
        lambda record: record | {"format": "1"},
        lambda record: record | {"score_scale": 0},
        lambda record: record | {"step": -1},
        lambda record: {"format": 1},
        lambda record: "Reject",
    ],
)
def test_a_damaged_record_is_named(damage):
    model = tiny("BertForSequenceClassification")
    model.config.convfy = damage(attach(copy.deepcopy(model), TASK).config.convfy)
    with pytest.raises(ValueError, match="'convfy' of the model's config is damaged"):
        restore(model)


def test_a_loss_that_passes_the_layer_by_is_refused_at_the_call():
    class Focal(hf.BertForSequenceClassification):
        def forward(self, input_ids, labels=None):
            outputs = super().forward(input_ids)
            outputs["loss"] = outputs.logits.softmax(1).square().mean()
            return outputs

    name = "BertForSequenceClassification"
    with pytest.raises(ValueError, match="Focal: its loss is not the cross-entropy"):
        attach(Focal(tiny(name).config))(**batch_for(name))


def test_a_model_with_a_loss_of_its_own_is_refused_at_the_call():
    name, sizes = (
        "ProphetNetForCausalLM",
        {"vocab_size": 11, "hidden_size": 16, "num_decoder_layers": 1},
    )
    with pytest.raises(ValueError, match=f"{name}: its loss is not the cross-entropy"):
        attach(tiny(name, **sizes))(**batch_for(name))


def test_a_loss_in_a_method_of_its_own_is_served():
    name = "Data2VecVisionForSemanticSegmentation"
    sizes = SIZES | {"num_hidden_layers": 4, "image_size": 8, "patch_size": 4, "num_labels": 3}
    plain = tiny(
        name, **sizes, out_indices=[1, 2, 3, 4], use_auxiliary_head=False, initializer_range=0.5
    )
    model, batch = attach(copy.deepcopy(plain), TASK, strength=4), batch_for(name)
    expected = gradients(loss_of_scores(name, plain, batch), plain)
    assert_same_gradients(gradients(model(**batch).loss, model), expected)


@pytest.mark.parametrize("level", [-100, 20])
def test_a_repetition_penalty_sees_the_scores_level(level):
    name = "BartForConditionalGeneration"
    plain, tokens = tiny(name), batch_for(name)["input_ids"]
    plain.final_logits_bias += level
    options = {"max_new_tokens": 12, "min_new_tokens": 12}
    expected = plain.generate(tokens, repetition_penalty=1.02, **options)
    assert not expected.equal(plain.generate(tokens, **options))
    model = attach(copy.deepcopy(plain), strength=1e-6)
    assert_close(model.generate(tokens, repetition_penalty=1.02, **options), expected)
    # At a high strength, the level must not round the best tokens together.
    options = {"max_new_tokens": 12, "forced_eos_token_id": None, "eos_token_id": None}
    assert_close(
        attach(model, strength=16).generate(tokens, **options), plain.generate(tokens, **options)
    )


def test_generating_with_a_part_of_the_model_is_refused():
    vision = SIZES | {"image_size": 8, "patch_size": 4}
    text = TEXT | {"encoder_hidden_size": 8, "sep_token_id": 2}
    model = attach(tiny("BlipForConditionalGeneration", text_config=text, vision_config=vision))
    with pytest.raises(ValueError, match="generates with a part of itself"):
        model.generate(torch.zeros(1, 3, 8, 8), max_new_tokens=2)
