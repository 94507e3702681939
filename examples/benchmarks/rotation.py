"""A `Rotation` of SmolLM2-135M beside BAdam, LoRA of rank 16, and full fine-tuning in float32.

    python rotation.py memory|speed|learning [tiny]

Downloads HuggingFaceTB/SmolLM2-135M (270 MB), or with `tiny` uses a random model. Needs peft.
BAdam takes part if `pip install badam` has been run.
"""

import contextlib
import copy
import gc
import importlib.util
import io
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import torch.distributed as dist
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

import freezable
from freezable.transformers import FreezeCallback

NAME, LENGTH, TINY = "HuggingFaceTB/SmolLM2-135M", 256, "tiny" in sys.argv
BADAM = ["BAdam"] if importlib.util.find_spec("badam") else []
transformers.logging.disable_progress_bar()


def load():
    """The model in bfloat16, and Python's own manual in pieces of equal length."""
    torch.manual_seed(0)
    if TINY:
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=5, **sizes)
        return transformers.LlamaForCausalLM(config).bfloat16(), torch.randint(32, (100, 1, 8))
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
    # Some topics repeat others, and no paragraph may be both trained on and held out.
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokens = torch.tensor(tokenizer("\n\n".join(paragraphs), verbose=False).input_ids)
    pieces = tokens.unfold(0, LENGTH, LENGTH)[:, None]
    return model, pieces[torch.randperm(len(pieces))]


class Run:
    """One way to train all the layers of a model."""

    def __init__(self, kind, model, every, rate=2e-5, count=1):
        self.steps, self.rotation, self.is_mixed = 0, None, kind in ("Rotation", "LoRA")
        if kind == "LoRA":
            torch.manual_seed(0)
            config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
            model = peft.get_peft_model(model, config)
        elif kind.endswith("float32"):
            freezable.train_only(model.float(), "model.layers")
        self.model = self.wrapped = model.train()
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
        if kind == "BAdam":
            from badam import BlockOptimizer

            with contextlib.redirect_stdout(io.StringIO()):
                named = list(model.named_parameters())
                self.optimizer = BlockOptimizer(self.optimizer, named, switch_block_every=every)
        elif kind.startswith("Rotation"):
            self.rotation = freezable.Rotation(
                "model.layers", every=every, count=count, order="descending"
            )
            self.rotation.apply(model, 0, self.optimizer)
            self.upcast = freezable.upcast_trainable(model)

    def step(self, **inputs):
        if self.rotation:
            self.rotation.apply(self.model, self.steps, self.optimizer)
        with torch.autocast("cpu", torch.bfloat16, enabled=self.is_mixed):
            loss = self.wrapped(**inputs, use_cache=False).loss
        loss.backward()
        with contextlib.redirect_stdout(io.StringIO()):  # BAdam announces each turn
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1


def mebibytes_held(model, optimizer):
    """The weights, the gradients and the optimizer's state, as they are now."""
    with freezable.measure(model, optimizer) as cost:
        pass
    stepped = {param for group in optimizer.param_groups for param in group["params"]}
    copies = stepped - set(model.parameters())  # BAdam steps copies
    more = [*copies, *(param.grad for param in copies if param.grad is not None)]
    total = cost.weights + cost.gradients + cost.optimizer + sum(t.nbytes for t in more)
    return total / 2**20


def memory_of(rank, kind, loop, folder):
    """A round of one-step turns, and one step more. What is held is counted as each step ends."""
    if "DDP" in loop:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        dist.init_process_group("gloo", Path(folder, "store").as_uri(), world_size=2, rank=rank)
    (model, pieces), held, resident = load(), [], []
    data = [{"input_ids": ids, "labels": ids} for ids in pieces[:, :, :64]]
    steps = len(model.model.layers) + 1 if kind != "full in float32" else 2

    def count(optimizer, *_):
        if type(optimizer) is torch.optim.AdamW:
            held.append(mebibytes_held(model, optimizer))
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            resident.append(peak / (2**20 if sys.platform == "darwin" else 2**10))

    register_optimizer_step_post_hook(count)
    if "Trainer" in loop:
        rotation = freezable.Rotation("model.layers", every=1, order="descending")
        options = {"bf16": True, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
        args = transformers.TrainingArguments(
            folder, max_steps=steps, per_device_train_batch_size=1, **options
        )
        callbacks = [FreezeCallback(rotation, unit="step", upcast=True)]
        data = [{name: ids[0] for name, ids in sample.items()} for sample in data]
        with contextlib.redirect_stdout(io.StringIO()):
            transformers.Trainer(model, args, train_dataset=data, callbacks=callbacks).train()
    else:
        run = Run(kind, model, every=1)
        if "DDP" in loop:
            run.wrapped = torch.nn.parallel.DistributedDataParallel(model)
        for inputs in data[:steps]:
            run.step(**inputs)
    if rank == 0:
        print(
            f"{kind:<16}{loop:<14} holds {held[0]:4.0f} MiB at first and at most {max(held):4.0f}; "
            f"peak resident {resident[0]:4.0f} MiB at first and {resident[-1]:4.0f} at the end",
            flush=True,
        )


def memory():
    """Each contender has processes of its own, since the peak of a process never falls."""
    cases = [(kind, "plain loop") for kind in ("Rotation", *BADAM, "LoRA", "full in float32")]
    for kind, loop in cases + [("Rotation", loop) for loop in ("DDP", "Trainer", "Trainer, DDP")]:
        with tempfile.TemporaryDirectory() as folder:
            arguments, ranks = (kind, loop, folder), 2 if "DDP" in loop else 1
            torch.multiprocessing.start_processes(memory_of, arguments, ranks, start_method="fork")


def speed():
    """A round of two-step turns. The contenders alternate, and changes of turn are timed too."""
    base, pieces = load()
    runs = {kind: Run(kind, copy.deepcopy(base), 2) for kind in ("Rotation", *BADAM, "LoRA")}
    seconds, steps = dict.fromkeys(runs, 0.0), 2 * len(base.model.layers)
    gc.freeze()  # BAdam collects garbage after each turn, which such short turns would overstate
    for i, ids in enumerate(pieces[: steps + 1]):
        for kind, run in runs.items():
            start = time.perf_counter()
            run.step(input_ids=ids, labels=ids)
            seconds[kind] += (time.perf_counter() - start) * (i > 0)
    for kind, total in seconds.items():
        print(
            f"{kind:<9} {total / steps:.3f} s a step, {seconds['LoRA'] / total:.2f}x LoRA's speed"
        )


def top_layers():
    """A model of the top four layers, and their inputs for 96 pieces of text."""
    base, pieces = load()
    data = []
    for ids in pieces[:96]:
        with torch.no_grad():
            features = base.model(ids, output_hidden_states=True).hidden_states[-5]
        data.append((features, ids))
    base.model.layers = base.model.layers[-4:]
    return base, data


@torch.no_grad()
def held_out_loss(model, data):
    """The loss on the last pieces, in float32 for all."""
    model.float().eval()
    losses = [model(inputs_embeds=x.float(), labels=ids).loss for x, ids in data[80:]]
    return torch.stack(losses).mean().item()


def falls(cases):
    """Train the top layers for two rounds of ten-step turns, and judge them on the last pieces."""
    base, data = top_layers()
    first = held_out_loss(copy.deepcopy(base), data)
    for kind, rate in cases:
        run = Run(kind, copy.deepcopy(base), 10, rate)
        for x, ids in data[:80]:
            run.step(inputs_embeds=x.float() if "float32" in kind else x, labels=ids)
        if run.rotation:
            run.upcast.remove()
        yield kind, rate, first - held_out_loss(run.model, data)


def learning():
    results = list(falls((kind, 2e-5) for kind in ("Rotation in float32", "Rotation", *BADAM)))
    for kind, _, fall in results:
        print(f"{kind:<20} held-out loss fell by {fall:.4f}, {fall / results[0][2]:4.0%}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (memory, speed, learning)}
    parts.get("".join(sys.argv[1:2]), lambda: sys.exit(__doc__))()
