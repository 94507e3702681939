"""Teach a pretrained language model new tokens, with LoRA under `Trainer`, and save just that.

Needs the `integrations` extra and peft, and downloads distilbert/distilgpt2 (350 MB).
"""

import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import freezable
from freezable.transformers import FreezeCallback

NAME = "distilbert/distilgpt2"
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
old = len(tokenizer)
tokenizer.add_tokens(["<ask>", "<answer>"])


def build():
    model = AutoModelForCausalLM.from_pretrained(NAME)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return get_peft_model(model, LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True))


def train(folder, checkpoint=None):
    model = build()
    new_rows = freezable.entries(model.get_input_embeddings().weight, slice(old, None))
    # peft has switched the embedding off by hand, hence partial=False. The output layer is tied.
    stages = FreezeCallback({0: ["*.lora_A", "*.lora_B", new_rows]}, unit="step", partial=False)
    options = {"learning_rate": 5e-3, "weight_decay": 0.1, "logging_steps": 4, "report_to": []}
    arguments = TrainingArguments(folder, max_steps=8, save_steps=4, **options)
    Trainer(model, arguments, train_dataset=data, callbacks=[stages]).train(checkpoint)
    return model.cpu()


tokens = tokenizer("<ask>What does frozen mean?<answer>It means frozen.").input_ids
data = [{"input_ids": tokens, "labels": tokens}]
with tempfile.TemporaryDirectory() as folder:
    model, restored = train(folder), build()
    print(f"{freezable.num_trainable(model):,} trainable")
    rows = [one.get_input_embeddings().weight[:old] for one in (model, restored)]
    print("old rows unchanged:", torch.equal(*rows))

    # This file has the adapters, the two new rows, and hashes of all that has stayed the same.
    # It is all that you need to ship. peft's own file beside it has the whole resized embedding.
    file, result = Path(folder, "checkpoint-8/freezable_changes.pt"), freezable.fingerprint(model)
    print(f"saved {file.stat().st_size / 1e3:.0f} KB")
    freezable.load_weights(restored, file)  # a model with other pretrained weights is refused
    print("restored exactly:", freezable.fingerprint(restored) == result)

    resumed = train(folder, f"{folder}/checkpoint-4")
    print("resumed exactly:", freezable.fingerprint(resumed) == result)
