"""Tune all 30 layers of a pretrained language model in turn, in the memory of one, under Trainer.

Needs the `transformers` extra, and downloads HuggingFaceTB/SmolLM2-135M (270 MB).
"""

import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import freezable
from freezable.transformers import FreezeCallback

NAME = "HuggingFaceTB/SmolLM2-135M"
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
text = topics["types"][:8000]  # from Python's manual
tokens = AutoTokenizer.from_pretrained(NAME)(text).input_ids
pieces = torch.tensor(tokens).unfold(0, 32, 32)
data = [{"input_ids": ids, "labels": ids} for ids in pieces]

# Turns of one step keep this example short. In a real run, let them last 50 steps or so.
rotation = freezable.Rotation("model.layers", every=1)

with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(
        folder,
        bf16=True,  # autocast, since the layer whose turn it is trains in float32
        use_cpu=not torch.cuda.is_available(),
        learning_rate=1e-4,
        lr_scheduler_type="constant",  # so that the last layer of the round learns too
        max_steps=30,  # one round
        per_device_train_batch_size=1,
    )
    callbacks = [FreezeCallback(rotation, unit="step", upcast=True)]
    trainer = Trainer(model, args, train_dataset=data[:-4], callbacks=callbacks)
    before = trainer.evaluate(data[-4:])["eval_loss"]
    trainer.train()
    print(f"tensors with optimizer state: {len(trainer.optimizer.state)}")

    freezable.upcast_trainable(model).remove()  # the last turn's layer returns to bfloat16
    print(f"the held-out loss fell by {before - trainer.evaluate(data[-4:])['eval_loss']:.2f}")
    trainer.save_model()
