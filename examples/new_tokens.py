"""Teach a pretrained language model new tokens, with LoRA under `Trainer`, and save just that.

Needs the `integrations` extra and peft, and downloads distilbert/distilgpt2 (350 MB).
"""

import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import freezable

NAME = "distilbert/distilgpt2"
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
old = len(tokenizer)
tokenizer.add_tokens(["<ask>", "<answer>"])


def build():
    model = AutoModelForCausalLM.from_pretrained(NAME)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return get_peft_model(model, LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True))


model = build()
embedding = model.get_input_embeddings().weight  # the output layer is tied to it
old_rows = embedding[:old].detach().clone()

# peft has switched the embedding off by hand, hence partial=False.
freezable.unfreeze(model, freezable.entries(embedding, slice(old, None)), partial=False)
print(f"{freezable.num_trainable(model):,} trainable")

tokens = tokenizer("<ask>What does frozen mean?<answer>It means frozen.").input_ids
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=8,
        learning_rate=5e-3,
        weight_decay=0.1,
        logging_steps=4,
        save_strategy="no",
        report_to=[],
    )
    Trainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}]).train()
    print("old rows unchanged:", torch.equal(embedding[:old].cpu(), old_rows))

    # The file has the adapters, the two new rows, and hashes of all that has stayed the same.
    file = Path(folder, "changes.pt")
    torch.save(freezable.changed_state_dict(model, base=build(), compact=True), file)
    print(f"saved {file.stat().st_size / 1e3:.0f} KB")

    restored = build()
    freezable.load_weights(restored, file)  # a model with other pretrained weights is refused
print("restored exactly:", freezable.fingerprint(restored) == freezable.fingerprint(model))
