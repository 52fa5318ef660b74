"""`compute_metrics` through the Trainer's settings, against the loss counted by hand."""

import pytest
import torch
import transformers as hf
from tiny_models import arguments_for, batch_for, rows_of, tiny

from convfy import tasks
from convfy.transformers import compute_metrics

TASK = tasks.Reject(0.4)
SHIFTING = "LlamaForCausalLM", "MixtralForCausalLM"
MODELS = [*SHIFTING, "BartForCausalLM", "BertForSequenceClassification", "BertForQuestionAnswering"]
SETTINGS = {
    "listed": {"eval_do_concat_batches": False},
    "listed and moved": {"eval_do_concat_batches": False, "eval_accumulation_steps": 1},
    "batch by batch": {"batch_eval_metrics": True},
    "joined": {},
}


def by_hand(name, model, batch):
    outputs = model(batch["input_ids"])
    if "Question" in name:
        logits = torch.cat([outputs.start_logits, outputs.end_logits])
        labels = torch.cat([batch["start_positions"], batch["end_positions"]])
    elif name in SHIFTING:
        logits, labels = outputs.logits[:, :-1], batch["labels"][:, 1:]
    else:
        logits, labels = outputs.logits, batch["labels"]
    top, guesses = logits[labels >= 0].softmax(-1).max(-1)
    losses = torch.where(top >= 0.6, guesses != labels[labels >= 0], 0.4)
    return {"task_loss": float(losses.mean()), "coverage": float((top >= 0.6).float().mean())}


def evaluated(model, batch, folder, task=TASK, preprocess=None, kind=hf.Trainer, **options):
    config = hf.Seq2SeqTrainingArguments if kind is hf.Seq2SeqTrainer else hf.TrainingArguments
    trainer = kind(
        model,
        arguments_for(folder, config, per_device_eval_batch_size=3, **options),
        compute_metrics=compute_metrics(model, task),
        preprocess_logits_for_metrics=preprocess,
    )
    trainer.evaluate(rows_of(batch)[:1])  # nothing of this may be left over
    found = trainer.evaluate(rows_of(batch))
    return {
        name: found[f"eval_{name}"] for name in ("task_loss", "coverage") if f"eval_{name}" in found
    }


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("setting", SETTINGS)
def test_every_row_counts_once(name, setting, tmp_path):
    model, batch = tiny(name), batch_for(name)
    found = evaluated(model, batch, tmp_path, **SETTINGS[setting])
    assert found == pytest.approx(by_hand(name, model, batch))


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "BertForSequenceClassification"])
@pytest.mark.parametrize("gives", ["decisions", "probabilities"])
def test_preprocessed_logits(name, gives, tmp_path):
    def preprocess(logits, labels):
        return TASK.decide(logits.softmax(-1)) if gives == "decisions" else logits.softmax(-1)

    model, batch = tiny(name), batch_for(name)
    found = evaluated(model, batch, tmp_path, preprocess=preprocess)
    assert found == pytest.approx(by_hand(name, model, batch))


def test_the_label_that_a_segmentation_ignores():
    model = tiny("SegformerForSemanticSegmentation", semantic_loss_ignore_index=0)
    labels = torch.tensor([[[0, 1], [2, 0]]])
    logits = torch.eye(3)[labels.clamp(min=1)].movedim(-1, 1) * 9
    found = compute_metrics(model, tasks.ZeroOne())(
        hf.EvalPrediction(logits.numpy(), labels.numpy())
    )
    assert found == {"task_loss": 0}


@pytest.mark.parametrize("length", [4, 7, 12])
def test_generated_texts_are_compared_place_by_place(length, tmp_path):
    name = "T5ForConditionalGeneration"
    model, batch = tiny(name), batch_for(name)
    texts = model.generate(batch["input_ids"], max_length=7)[:, 1:]
    batch["labels"] = torch.where(torch.arange(6) % 2 == 0, texts, batch["labels"])
    options = {"predict_with_generate": True, "generation_max_length": length}
    found = evaluated(model, batch, tmp_path, tasks.ZeroOne(), kind=hf.Seq2SeqTrainer, **options)
    is_wrong = (texts != batch["labels"]) | (torch.arange(6) >= length - 1)
    assert 0 < found["task_loss"] < 1
    assert found["task_loss"] == pytest.approx(float(is_wrong[batch["labels"] > 0].float().mean()))


def test_texts_that_were_generated_from_their_labels_are_refused():
    model, tokens = tiny("LlamaForCausalLM"), batch_for("LlamaForCausalLM")["input_ids"]
    texts = model.generate(tokens, max_new_tokens=2)
    with pytest.raises(ValueError, match="predict_with_generate=False"):
        compute_metrics(model, TASK)(hf.EvalPrediction(texts, tokens))


def test_asking_a_model_whether_it_shifts_leaves_it_as_it_was():
    model = tiny("GPT2LMHeadModel").train()
    model.lm_head.eval()
    modes, state = [it.training for it in model.modules()], torch.get_rng_state()
    compute_metrics(model, TASK)
    assert [it.training for it in model.modules()] == modes
    assert torch.get_rng_state().equal(state)
