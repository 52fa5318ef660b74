"""Fine-tune a small encoder to tag entities, when missing one costs more than a false alarm.

Usage: python examples/wnut_tagger.py DATA_FOLDER (see docs/data.md)
"""

import sys
import tempfile

import pandas as pd
import transformers

from convfy.tasks import CostMatrix
from convfy.transformers import attach, compute_metrics

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCE = "Just landed in Toronto with Taylor Swift on my iPhone"

table = pd.read_csv(f"{sys.argv[1]}/wnut17.csv.gz", keep_default_na=False)
tags = sorted(set(" ".join(table.tags).split()))
task = CostMatrix.from_function(
    lambda decided, true: 0 if decided == true else 5 if decided == "O" else 1, tags
)
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)


def encoded(row):
    """Give each word's first piece its tag, and the others -100."""
    pieces = tokenizer(row.tokens.split(" "), is_split_into_words=True, truncation=True)
    words, own = pieces.word_ids(), row.tags.split(" ")
    labels = [
        -100 if word in (None, before) else tags.index(own[word])
        for word, before in zip(words, [None, *words], strict=False)
    ]
    return {**pieces, "labels": labels}


train, test = (
    [encoded(row) for row in table[table.split == part].itertuples()] for part in ("train", "test")
)


def fine_tune(with_layer, folder):
    transformers.set_seed(0)
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        MODEL, id2label=dict(enumerate(tags))
    )
    if with_layer:
        attach(model, task)  # the one line that differs
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=2,
        learning_rate=3e-4,
        per_device_train_batch_size=32,
        save_strategy="no",
        report_to=[],
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        data_collator=transformers.DataCollatorForTokenClassification(tokenizer),
        train_dataset=train,
        processing_class=tokenizer,
        compute_metrics=compute_metrics(model, task),
    )
    trainer.train()
    trainer.save_model()
    return trainer.evaluate(test)["eval_task_loss"]


report = []
for name, with_layer in [("cross-entropy, Bayes decision", False), ("convfy", True)]:
    with tempfile.TemporaryDirectory() as folder:
        cost = fine_tune(with_layer, folder)
        tagger = transformers.pipeline("token-classification", folder)
    # A pipeline names the likeliest tag. For the cheapest, give `task.decide` the probabilities.
    found = [f"{it['word']}: {it['entity']} {it['score']:.2f}" for it in tagger(SENTENCE)]
    report.append(f"{name}: {cost:.4f} a word\n    {', '.join(found)}")
print(*report, sep="\n")
