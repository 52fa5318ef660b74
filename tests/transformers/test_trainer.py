"""The Hugging Face adapter, through real Trainer steps on tiny models with random weights."""

import copy

import pytest
import torch
import transformers
from tiny_models import batch_for, tiny
from torch.testing import assert_close

from convfy.tasks import Hamming, Reject, ZeroOne
from convfy.torch import trainer_loss
from convfy.transformers import attach


def _model_and_labels(kind, tokens):
    torch.manual_seed(0)
    if kind == "causal":
        drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        ends = {"bos_token_id": 0, "eos_token_id": 0}
        config = transformers.GPT2Config(
            vocab_size=11, n_embd=8, n_layer=1, n_head=1, **drops, **ends
        )
        labels = tokens.clone()
        labels[0, 2:] = -100  # the two halves of the batch count differently
        return transformers.GPT2LMHeadModel(config), labels
    sizes = {"vocab_size": 11, "dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 1}
    drops = dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], 0.0)
    config = transformers.DistilBertConfig(num_labels=3, **sizes, **drops)
    labels = torch.rand(4, 3).softmax(1) if kind == "soft" else torch.tensor([0, 2, -100, 1])
    return transformers.DistilBertForSequenceClassification(config), labels


def _after_one_step(model, tokens, labels, compute_loss, batch, folder):
    model = copy.deepcopy(model)
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=4 // batch,
        max_steps=1,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    rows = [{"input_ids": ids, "labels": label} for ids, label in zip(tokens, labels, strict=True)]
    transformers.Trainer(
        model, arguments, train_dataset=rows, compute_loss_func=compute_loss
    ).train()
    return list(model.parameters())


@pytest.mark.parametrize("kind", ["hard", "soft", "causal"])
def test_accumulation_changes_nothing_and_strength_0_is_the_models_own_loss(kind, tmp_path):
    tokens = torch.arange(24).reshape(4, 6) % 10 + 1
    model, labels = _model_and_labels(kind, tokens)

    def step(compute_loss, batch):
        return _after_one_step(model, tokens, labels, compute_loss, batch, tmp_path)

    shifts = kind == "causal"
    ours = trainer_loss(Reject(0.3), shift_labels=shifts)
    assert_close(step(ours, 2), step(ours, 4))
    if kind == "soft":  # the model would read these labels as a multilabel problem
        loss = torch.nn.functional.cross_entropy(model(tokens).logits, labels)
        grads = torch.autograd.grad(loss, list(model.parameters()))
        expected = [weight - grad for weight, grad in zip(model.parameters(), grads, strict=True)]
    else:
        expected = step(None, 4)
    assert_close(step(trainer_loss(strength=0, shift_labels=shifts), 2), expected)


def _trainers_loss(model, batch, folder, **options):
    arguments = transformers.TrainingArguments(folder, report_to=[], use_cpu=True)
    loss = trainer_loss(**{"strength": 0} | options)
    trainer = transformers.Trainer(
        model, arguments, compute_loss_func=lambda *given, **named: loss(*given, **named)
    )
    return trainer.compute_loss(model, dict(batch))


RIGHT = ["BertForSequenceClassification", "BertForMaskedLM", "RobertaForTokenClassification"]
UNKNOWN = [
    "GPT2LMHeadModel",
    "BartForCausalLM",
    "BartForConditionalGeneration",
    "ReformerModelWithLMHead",
    "MixtralForCausalLM",
    "BertForQuestionAnswering",
    "SegformerForSemanticSegmentation",
]


@pytest.mark.parametrize("name", [*RIGHT, *UNKNOWN])
def test_it_is_the_models_own_loss_or_points_to_attach(name, tmp_path):
    model, batch = tiny(name), batch_for(name)
    if name in RIGHT:
        assert_close(_trainers_loss(model, batch, tmp_path), model(**batch).loss)
        return
    with pytest.raises(ValueError, match=r"convfy\.transformers\.attach"):
        _trainers_loss(model, batch, tmp_path)


@pytest.mark.parametrize("name", ["BartForCausalLM", "GPT2LMHeadModel", "LlamaForCausalLM"])
def test_a_language_model_needs_shift_labels(name, tmp_path):
    model, batch = tiny(name), batch_for(name)
    with pytest.raises(ValueError, match="pass shift_labels"):
        _trainers_loss(model, batch, tmp_path)
    found = _trainers_loss(model, batch, tmp_path, shift_labels="Bart" not in name)
    assert_close(found, model(**batch).loss)


@pytest.mark.parametrize("warmup_steps", [0, 50])
def test_only_cross_entropy_may_follow_the_layer(warmup_steps, tmp_path):
    name = "BertForSequenceClassification"
    model, batch = attach(tiny(name), warmup_steps=warmup_steps), batch_for(name)
    assert_close(_trainers_loss(model, batch, tmp_path), model(**batch).loss)
    with pytest.raises(ValueError, match="has the layer"):
        _trainers_loss(model, batch, tmp_path, strength=1)


@pytest.mark.parametrize("averages", [True, False])
def test_two_gpus_give_the_loss_of_one(averages, tmp_path):
    name, loss = "BertForSequenceClassification", trainer_loss(strength=0)
    model, batch = tiny(name), batch_for(name) | {"labels": torch.tensor([0, 2, 1, 1])}
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=True)
    trainer = transformers.Trainer(model, arguments, compute_loss_func=loss)
    arguments._n_gpu, arguments.average_tokens_across_devices = 2, averages
    count = trainer._get_num_items_in_batch([batch], "cpu")
    assert count.shape == (2, 1)
    found = trainer.compute_loss(model, dict(batch), num_items_in_batch=count)
    assert_close(found.mean(), model(**batch).loss)


def test_label_sets_need_their_task(tmp_path):
    name = "BertForSequenceClassification"
    model, sets = tiny(name), torch.tensor([[0.0, 1, 1], [1, 0, 0], [0, 0, 0], [0, 1, 0]])
    batch = batch_for(name) | {"labels": sets}
    assert_close(_trainers_loss(model, batch, tmp_path, task=Hamming()), 3 * model(**batch).loss)
    for task, labels in [(None, sets), (ZeroOne(), sets), (None, torch.eye(4, 3)[[0, 1, 2, 0]])]:
        with pytest.raises(ValueError, match="Hamming"):
            _trainers_loss(model, batch | {"labels": labels}, tmp_path, task=task)
