"""The size of compact changes and of trainers' checkpoints with `omit=`, and what they cost.

    python examples/benchmarks/checkpoints.py [tiny] [new_tokens] [top_layers] [comparing]
                                              [frozen_backbone]

Needs the `integrations` extra, peft and torchvision, and downloads SmolLM2-135M (270 MB). With
`tiny`, small random models stand in. Files are not synced, so the times leave out the disk.
"""

import copy
import itertools
import logging
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import lightning
import peft
import torch
import torchvision
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from timing import compare
from torch import nn

import freezable
import freezable.lightning
import freezable.transformers

TINY = "tiny" in sys.argv
ROUNDS = 1 if TINY else 5


def show(title, size):
    print(f"{title:<58}{size / 1e3:12,.1f} KB")


def peak_memory(run, ignoring=None):
    """The most bytes that torch has allocated at once during a call.

    The profiler counts a mapped file as an allocation. Pass its size in `ignoring`.
    """
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    sizes = [event.nbytes() for event in events if abs(event.nbytes()) != ignoring]
    return max(itertools.accumulate(sizes, initial=0))


def pretrained(folder):
    if not TINY:
        return snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "model.*"])
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "vocab_size": 99}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(folder)
    return folder


def new_tokens(folder):
    base = pretrained(folder / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    old = model.config.vocab_size
    embedding = model.resize_token_embeddings(old + 4, mean_resizing=False).weight
    fresh = copy.deepcopy(model)
    freezable.train_only(model, freezable.entries(embedding, slice(old, None)))
    tokens = torch.arange(old - 1, old + 4)[None]
    model(tokens, labels=tokens).loss.backward()
    torch.optim.SGD([embedding], lr=0.1).step()
    model.zero_grad()

    full, compact, plain = folder / "full.pt", folder / "compact.pt", folder / "plain.pt"

    def save(base=base):
        torch.save(freezable.changed_state_dict(model, base, compact=True), compact)

    def load():
        freezable.load_weights(fresh, compact)

    print("Four new tokens, in float32")
    values = load_file(Path(base, "model.safetensors"))  # the profiler would count the mapped file
    peaks = {"saving": peak_memory(lambda: save(values)), "loading": peak_memory(load)}
    assert freezable.fingerprint(fresh) == freezable.fingerprint(model)
    compare(
        "saving, against a full state_dict",
        lambda: torch.save(model.state_dict(), full),
        save,
        ROUNDS,
    )
    compare(
        "loading, against a full state_dict",
        lambda: fresh.load_state_dict(torch.load(full)),
        load,
        ROUNDS,
    )
    for name, peak in peaks.items():
        show(f"peak memory of {name}, beside the model and the base", peak)
    show("the largest tensor", embedding.nbytes)

    torch.save(freezable.changed_state_dict(model, base), plain)
    show("the new rows alone", embedding[old:].nbytes)
    show("a full state_dict", full.stat().st_size)
    show("changed_state_dict", plain.stat().st_size)
    show("changed_state_dict, compact, with the check of the base", compact.stat().st_size)
    config = peft.TrainableTokensConfig(token_indices=list(range(old, old + 4)))
    adapted = peft.get_peft_model(fresh, config)
    for option in ("auto", False):
        adapted.save_pretrained(folder / "peft", save_embedding_layers=option)
        size = (folder / "peft" / "adapter_model.safetensors").stat().st_size
        show(f"peft's trainable tokens, save_embedding_layers={option!r}", size)


class SaveTimer(transformers.TrainerCallback):
    """Nothing but the save comes between these two events."""

    def __init__(self):
        self.times = []

    def on_step_end(self, *args, **kwargs):
        self.start = time.perf_counter()

    def on_save(self, *args, **kwargs):
        self.times.append(time.perf_counter() - self.start)


def bytes_of_weights(output):
    """All that a run's folder holds of the weights, including any shared file."""
    files = [*Path(output).glob("checkpoint-*/*model.*"), *Path(output).glob("*.shared")]
    return sum(file.stat().st_size for file in files)


def trainer_for(model, output, omit, *callbacks, upcast=False):
    tokens = [1, 2, 3, 4]  # with only two, queries and keys might get no gradient
    stages = freezable.transformers.FreezeCallback(
        {0: "model.layers[-2:]"}, unit="step", upcast=upcast, omit=omit
    )
    options = {"max_steps": ROUNDS, "save_steps": 1, "save_total_limit": 1, "use_cpu": True}
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(output, bf16=upcast, **options),
        train_dataset=[{"input_ids": tokens, "labels": tokens}],
        callbacks=[stages, *callbacks],
    )
    trainer.remove_callback(transformers.ProgressCallback)
    return trainer


def top_layers(folder):
    """The folder keeps one checkpoint, so a shared file would count in full."""
    base = pretrained(folder / "base")
    for dtype, has_pad_token in [(torch.float32, False), (torch.bfloat16, True)]:
        upcast, timers, sizes = dtype == torch.bfloat16, {(): SaveTimer(), "*": SaveTimer()}, {}
        for omit in [*timers, *timers]:
            model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
            if has_pad_token:
                model.resize_token_embeddings(model.config.vocab_size + 1, mean_resizing=False)
            with tempfile.TemporaryDirectory(dir=folder) as output:
                trainer_for(model, output, omit, timers[omit], upcast=upcast).train()
                sizes[omit] = bytes_of_weights(output)
        trained = sum(param.nbytes for param in model.parameters() if param.requires_grad)
        title = f"The top two layers under Trainer, in {'upcast ' * upcast}{dtype}"
        print(f"\n{title}{', with a new pad token' * has_pad_token}")
        for name, pick in {"saving": statistics.median, "the first save": lambda t: t[0]}.items():
            full, small = (pick(timer.times) for timer in timers.values())
            times = f"({full * 1e3:.0f} ms -> {small * 1e3:.0f} ms)"
            print(f"{f'{name}, against a full checkpoint':<58}{full / small:6.2f}x  {times}")
        show("the weights in a run's folder, with a full checkpoint", sizes[()])
        show("with omit='*'", sizes["*"])
        print(f"{'that, against the bytes of what trained':<58}{sizes['*'] / trained:12.3f}x")


def comparing(folder):
    """The callback compares the model with its pretrained files as training begins."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        pretrained(folder / "base"), dtype=torch.float32
    )
    trainer = trainer_for(model, folder / "comparing", "*")
    trainer.create_optimizer()

    def begin():
        trainer.callback_handler.optimizer = trainer.optimizer
        trainer.callback_handler.on_train_begin(trainer.args, trainer.state, trainer.control)

    print("\nComparing a float32 model with its pretrained files")
    mapped = Path(model.name_or_path, "model.safetensors").stat().st_size
    show("peak memory, beside the model and the mapped file", peak_memory(begin, ignoring=mapped))
    show("the largest tensor", max(param.nbytes for param in model.parameters()))


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = torchvision.models.get_model("resnet18" if TINY else "resnet50")
        self.head, self.backbone.fc = nn.Linear(self.backbone.fc.in_features, 10), nn.Identity()
        freezable.freeze(self, "backbone")

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.head(self.backbone(batch[0])), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.head.parameters())


def frozen_backbone(folder):
    def fitted(omit, base=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_steps=1,
            callbacks=[freezable.lightning.FreezeCallback(omit=omit, base=base)],
            enable_checkpointing=False,
            **quiet,
        )
        samples = [(torch.randn(3, 32, 32), label) for label in range(2)]
        trainer.fit(Classifier(), torch.utils.data.DataLoader(samples, batch_size=2))
        return trainer

    print("\nA frozen ResNet with a trained head of 10 classes, under Lightning")
    fresh, base = Classifier(), folder / "backbone.pt"
    torch.save(fresh.backbone.state_dict(), base)
    whole, omitting = fitted(()), fitted("backbone", base)
    full, small = folder / "full.ckpt", folder / "small.ckpt"
    compare(
        "saving, against a full checkpoint",
        lambda: whole.save_checkpoint(full, weights_only=False),
        lambda: omitting.save_checkpoint(small, weights_only=False),
        ROUNDS,
    )
    compare(
        "loading the weights, against a full checkpoint",
        lambda: fresh.load_state_dict(torch.load(full)["state_dict"]),
        lambda: freezable.load_weights(fresh, small),
        ROUNDS,
    )
    show("a full checkpoint", full.stat().st_size)
    assert not list(folder.glob("*.shared"))
    show("with omit='backbone' and base=", small.stat().st_size)
    print(f"{'share of the full one':<58}{small.stat().st_size / full.stat().st_size:12.2%}")


logging.disable(logging.WARNING)
transformers.logging.disable_progress_bar()
warnings.filterwarnings("ignore", module="lightning|peft|torch.profiler")
with tempfile.TemporaryDirectory() as name:
    parts = [new_tokens, top_layers, comparing, frozen_backbone]
    for part in [part for part in parts if part.__name__ in sys.argv] or parts:
        part(Path(name))
