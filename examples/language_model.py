"""Tune the top of a pretrained language model, and save only what has changed.

Needs the `integrations` extra, and downloads distilbert/distilgpt2 (350 MB).
"""

import tempfile
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import freezable

NAME = "distilbert/distilgpt2"
torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(NAME).train()
text = "Frozen means frozen, and every freeze can be undone exactly."
tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids

base = freezable.fingerprint(model)
freezable.train_only(model, "transformer.h.[45]", nn.LayerNorm)
print(freezable.summary(model))

optimizer = torch.optim.AdamW(freezable.param_groups(model), lr=3e-4)
for step in range(5):
    optimizer.zero_grad()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss:.2f}")

with tempfile.TemporaryDirectory() as folder:
    changes = Path(folder, "changes.pt")
    torch.save(freezable.changed_state_dict(model, base), changes)
    print(f"saved {changes.stat().st_size / 1e6:.0f} MB")
    restored = AutoModelForCausalLM.from_pretrained(NAME)
    freezable.load_weights(restored, changes, allow_missing="*")
print("restored exactly:", freezable.fingerprint(restored) == freezable.fingerprint(model))
