"""Tune a pretrained language model in stages under Trainer, with checkpoints of what has changed.

Needs the `transformers` extra, and downloads distilbert/distilgpt2 (350 MB).
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import freezable
from freezable.transformers import FreezeCallback

NAME = "distilbert/distilgpt2"
STAGES = {0: "class:*Norm", 2: "class:*Norm, transformer.h[-2:]"}
tokens = AutoTokenizer.from_pretrained(NAME)("Frozen means frozen, and can be undone.").input_ids
data = [{"input_ids": tokens, "labels": tokens}]


def train(folder, checkpoint=None):
    model = AutoModelForCausalLM.from_pretrained(NAME)
    stages = FreezeCallback(STAGES, unit="step", omit="*")
    args = TrainingArguments(folder, max_steps=6, save_steps=3, learning_rate=1e-3, logging_steps=1)
    Trainer(model, args, train_dataset=data, callbacks=[stages]).train(checkpoint)
    return model


# Another program needs the pretrained model and the checkpoint. It refuses any other base.
SERVE = """
import sys, freezable, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
freezable.load_weights(model, sys.argv[2])
print(freezable.fingerprint(model))
"""

with tempfile.TemporaryDirectory() as folder:
    model = train(folder)
    print(freezable.summary(model))
    last, result = Path(folder, "checkpoint-6"), freezable.fingerprint(model)
    print(f"saved {(last / 'pytorch_model.bin').stat().st_size / 1e6:.0f} MB")
    served = subprocess.check_output([sys.executable, "-c", SERVE, NAME, last], text=True)
    print("restored exactly:", served.strip() == str(result))

    resumed = train(folder, f"{folder}/checkpoint-3")
    print("resumed exactly:", freezable.fingerprint(resumed) == result)
