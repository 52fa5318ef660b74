"""The perplexity of distilgpt2 on news, after 200 steps of tuning with and without `attach`."""

import argparse
from pathlib import Path

import pandas as pd
import torch
import transformers

from convfy.transformers import attach

MODEL, STEPS, RATE = "distilbert/distilgpt2", 200, 5e-5
BATCH, LENGTH, TEST_BATCHES = 2, 64, 30
SETTINGS = {"plain": None, "attach": {}, "scale auto": {"score_scale": "auto"}}


def batches_of(texts, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = [it for text in texts[:1000] for it in tokenizer(text + tokenizer.eos_token).input_ids]
    return torch.tensor(tokens[: count * BATCH * LENGTH]).reshape(count, BATCH, LENGTH)


def perplexity(table, settings):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).train()
    model = model if settings is None else attach(model, **settings)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for tokens in batches_of(table.text[table.split == "train"], STEPS):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        test = batches_of(table.text[table.split == "test"], TEST_BATCHES)
        return float(torch.stack([model.eval()(it, labels=it).loss for it in test]).mean().exp())


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.study.language_model", description=__doc__
    )
    parser.add_argument("data", type=Path, help="the data folder; see docs/data.md")
    table = pd.read_csv(parser.parse_args().data / "noisy_agnews.csv.gz")
    for name, settings in SETTINGS.items():
        print(f"{name}: {perplexity(table, settings):.1f}", flush=True)


if __name__ == "__main__":
    main()
