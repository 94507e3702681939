"""Tune all 30 layers of a pretrained language model under Trainer, five at a time.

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
text = topics["types"]  # from Python's manual
tokens = AutoTokenizer.from_pretrained(NAME)(text, truncation=True, max_length=4096).input_ids
pieces = torch.tensor(tokens).unfold(0, 64, 64)
data = [{"input_ids": ids, "labels": ids} for ids in pieces]

# Take as large a count as memory allows. Six turns make a round, which the run must complete.
rotation = freezable.Rotation("model.layers", count=5, every=5)

with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(
        folder,
        bf16=True,  # autocast, since the layers whose turn it is train in float32
        use_cpu=not torch.cuda.is_available(),
        learning_rate=3e-4,  # several times the rate of full fine-tuning
        max_steps=30,  # one round
        per_device_train_batch_size=2,
    )
    callbacks = [FreezeCallback(rotation, unit="step", upcast=True)]
    trainer = Trainer(model, args, train_dataset=data[:-4], callbacks=callbacks)
    before = trainer.evaluate(data[-4:])["eval_loss"]
    trainer.train()
    print(f"tensors with optimizer state: {len(trainer.optimizer.state)}")

    freezable.upcast_trainable(model).remove()  # the last turn's layers return to bfloat16
    print(f"the held-out loss fell by {before - trainer.evaluate(data[-4:])['eval_loss']:.2f}")
    trainer.save_model()
