"""Tune a pretrained language model in stages under Trainer, and save only what has changed.

Needs the `transformers` extra, and downloads distilbert/distilgpt2 (350 MB).
"""

import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import freezable
from freezable.transformers import FreezeCallback

NAME = "distilbert/distilgpt2"
TRAINING = {"max_steps": 5, "learning_rate": 1e-3}
model = AutoModelForCausalLM.from_pretrained(NAME)
tokens = AutoTokenizer.from_pretrained(NAME)("Frozen means frozen, and can be undone.").input_ids
data = [{"input_ids": tokens, "labels": tokens}]
base = freezable.fingerprint(model)
stages = FreezeCallback({0: "class:*Norm", 2: "class:*Norm, transformer.h[-2:]"}, unit="step")

with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(folder, logging_steps=1, save_strategy="no", **TRAINING)
    Trainer(model, args, train_dataset=data, callbacks=[stages]).train()
    print(freezable.summary(model))

    changes = Path(folder, "changes.pt")
    torch.save(freezable.changed_state_dict(model, base), changes)
    print(f"saved {changes.stat().st_size / 1e6:.0f} MB")
    restored = AutoModelForCausalLM.from_pretrained(NAME)
    freezable.load_weights(restored, changes, allow_missing="*")
print("restored exactly:", freezable.fingerprint(restored) == freezable.fingerprint(model))
