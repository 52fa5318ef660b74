"""A few Hugging Face Trainer steps on the card questions of banking77, with a reject option.

Usage: python examples/trainer_steps.py DATA_FOLDER (see docs/data.md)
"""

import sys
import tempfile

import pandas as pd
import torch
import transformers

from convfy.tasks import Reject
from convfy.torch import ConvFYLoss, trainer_loss

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
table = pd.read_csv(f"{sys.argv[1]}/banking77.csv.gz").query("category.str.startswith('card_')")
table["label"], intents = pd.factorize(table.category)
train, test = (
    [
        {**tokenizer(row.text), "labels": row.label}
        for row in table[table.split == part].itertuples()
    ]
    for part in ("train", "test")
)
task = Reject(0.2, n_classes=len(intents))


def held_out_scores(compute_loss):
    transformers.set_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=len(intents)
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=100,
            learning_rate=5e-4,
            per_device_train_batch_size=16,
            save_strategy="no",
            report_to=[],
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=train,
            processing_class=tokenizer,
            compute_loss_func=compute_loss,
        )
        trainer.train()
        return torch.as_tensor(trainer.predict(test).predictions)


bayes = task.decide(held_out_scores(None).softmax(1))
ours = ConvFYLoss(task).predict(held_out_scores(trainer_loss(task)))
labels = [row["labels"] for row in test]
print(f"cross-entropy, Bayes decision: {task.loss(bayes, labels).mean():.4f}")
print(f"convfy:                        {task.loss(ours, labels).mean():.4f}")
