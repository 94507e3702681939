"""Tune the top of a pretrained language model in bfloat16, under Trainer.

Only what trains is float32, and only that runs backward. Needs the `transformers` extra, and
downloads HuggingFaceTB/SmolLM2-135M (270 MB).
"""

import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import freezable
from freezable.transformers import FreezeCallback

NAME = "HuggingFaceTB/SmolLM2-135M"
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
tokens = AutoTokenizer.from_pretrained(NAME)("Frozen means frozen, and can be undone.").input_ids
data = [{"input_ids": tokens, "labels": tokens}]
layers = {0: "model.layers[-2:]", 5: "model.layers[-4:]"}
stages = FreezeCallback(layers, unit="step", upcast=True, omit="*")

with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(
        folder,
        bf16=True,  # autocast, which lets float32 and bfloat16 weights work together
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=True,
        learning_rate=2e-5,
        max_steps=10,
        logging_steps=1,
        save_steps=5,
    )
    trainer = Trainer(model, args, train_dataset=data, callbacks=[stages])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(f"the loss fell by {losses[0] - losses[-1]:.2f}")

    # Round the trained layers back before the final save. The model then needs no autocast.
    freezable.upcast_trainable(model).remove()
    model.save_pretrained(folder)
    restored = AutoModelForCausalLM.from_pretrained(folder)
    print("restored exactly:", freezable.fingerprint(restored) == freezable.fingerprint(model))
    print("for inference:", {param.dtype for param in restored.parameters()})
