"""Tune every layer of a pretrained model under Trainer, with the resting layers kept in int8.

Needs the `transformers` extra, and downloads HuggingFaceTB/SmolLM2-135M (270 MB).
"""

import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import freezable
from freezable.transformers import FreezeCallback

NAME = "HuggingFaceTB/SmolLM2-135M"
tokens = AutoTokenizer.from_pretrained(NAME)(topics["specialnames"][:4000]).input_ids
data = [{"input_ids": ids, "labels": ids} for ids in torch.tensor(tokens).unfold(0, 64, 64)]


def train(folder, compress):
    # Frozen from the start, it takes only its small copies along when Trainer moves it to a GPU.
    model = freezable.freeze(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16))
    if compress:
        print(freezable.compress_frozen(model))

    rotation = freezable.Rotation("model.layers", every=2, order="descending")
    args = TrainingArguments(
        folder,
        max_steps=6,  # a whole round takes 60
        per_device_train_batch_size=1,
        learning_rate=3e-4,
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
    )
    callback = FreezeCallback(rotation, unit="step", upcast=True)
    trainer = Trainer(model, args, train_dataset=data, callbacks=[callback])
    with freezable.measure(model) as cost:
        loss = trainer.train().training_loss
    title = "with int8" if compress else "without"
    print(f"{title}: weights {cost.weights / 2**20:.0f} MiB, peak {cost.peak / 2**20:.0f} MiB")
    print(f"mean loss {loss:.3f}")
    return model


with tempfile.TemporaryDirectory() as folder:
    train(folder, compress=False)
    model = train(folder, compress=True)
    freezable.upcast_trainable(model).remove()  # the last layer that trained returns to bfloat16

    # A save has the exact values, and not the int8 ones.
    model.save_pretrained(folder)
    saved, original = (AutoModelForCausalLM.from_pretrained(name) for name in (folder, NAME))
    hashes = [freezable.fingerprint(one.model.layers[0]) for one in (saved, original)]
    print("a layer that had no turn is saved exactly:", hashes[0] == hashes[1])
