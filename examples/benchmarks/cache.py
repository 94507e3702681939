"""What `cache_outputs` saves: python examples/benchmarks/cache.py [--quick] [part ...]

The parts are probe, bert, llama, layer4 and entries. The first four time whole epochs of a shuffled
run, beside the same run without a cache and one on features that were stored by hand. The probe
also runs beside torchcache, if that is installed.
"""

import copy
import importlib.util
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from timing import medians
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import freezable

QUICK = "--quick" in sys.argv
SAMPLES, SIDE = (8, 32) if QUICK else (512, 224)


def show(title, ratio, *seconds):
    print(f"  {title:<50}{ratio:9.2f}x  ({' -> '.join(f'{s * 1e3:,.2f} ms' for s in seconds)})")


def stepper(model, inputs):
    """A function that trains `model` for a step on `inputs(rows)`, and returns the seconds."""
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1e-5)

    def step(rows):
        batch = inputs(rows)
        start = time.perf_counter()
        optimizer.zero_grad()
        output = model(**batch) if isinstance(batch, dict) else model(batch)
        nn.functional.cross_entropy(getattr(output, "logits", output), rows % 2).backward()
        optimizer.step()
        return time.perf_counter() - start

    return step


def epochs(count, size, steps, every):
    """The mean time of a step. The contenders take turns, and the slow "none" skips some."""
    size, times = 4 if QUICK else size, {name: [] for name in steps}
    batches = [rows for _ in range(count) for rows in torch.randperm(SAMPLES).split(size)]
    for i, rows in enumerate(batches):
        for name, step in steps.items():
            if name != "none" or i % every == 1:
                times[name].append(step(rows))
    return {name: statistics.mean(seconds) for name, seconds in times.items()}


def first_epoch(title, size, none, ours):
    print(f"{title}; times are for one step")
    none, ours = epochs(1, size, {"none": none, "ours": ours}, every=4).values()
    show(f"first epoch, batch {size}, as slow", ours / none, none, ours)


def later_epochs(count, size, steps):
    times = epochs(count, size, steps, every=SAMPLES * count // size // 3 + 2)
    none = times.pop("none")
    for name, seconds in times.items():
        show(f"later epochs, batch {size}, {name}, as fast", none / seconds, none, seconds)


def resnet():
    from torchvision.models import resnet18, resnet50

    return resnet18() if QUICK else resnet50(), torch.randn(SAMPLES, 3, SIDE, SIDE)


def probe():
    backbone, images = resnet()
    head, backbone.fc = backbone.fc, nn.Identity()
    freezable.freeze(backbone)
    checked, trusted, rival = (copy.deepcopy(backbone) for _ in range(3))
    modules = {"none": backbone, "cache_outputs": checked, "check=False": trusted}
    if importlib.util.find_spec("torchcache"):
        from torchcache import torchcache

        @torchcache()
        class Rival(nn.Module):
            def forward(self, x):
                return rival(x)

        modules["torchcache"] = Rival()
    steps = {k: stepper(nn.Sequential(m, head), images.__getitem__) for k, m in modules.items()}
    steps["by hand"] = stepper(head, torch.randn(SAMPLES, head.in_features).__getitem__)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cache")  # one file for both, so that one first epoch fills it
        caches = [
            freezable.cache_outputs(checked, path=path),
            freezable.cache_outputs(trusted, path=path, check=False),
        ]
        first_epoch("A linear probe on a ResNet", 16, steps["none"], steps["cache_outputs"])
        trusted(images[:2])  # its first call identifies the module
        rival = checked  # torchcache is filled from our cache, which takes less time
        for batch in images.split(256) if "torchcache" in modules else ():
            modules["torchcache"](batch)
        for size in (16, 64):
            later_epochs(1 if QUICK else 3, size, steps)
        assert [cache.misses for cache in caches] == [SAMPLES, 2]
        for cache in caches:
            cache.remove()


def top_layers(title, model, inputs, top, features, **options):
    """`top` is the part of `model` that trains, and `features(rows)` gives what it takes."""
    ours = copy.deepcopy(model)
    steps = {"none": stepper(model, inputs), "cache_outputs": stepper(ours, inputs)}
    with freezable.cache_outputs(ours, **options) as cache:
        first_epoch(title, 32, *steps.values())
        later_epochs(1, 32, {**steps, "by hand": stepper(top, features)})
        assert cache.misses == cache.hits == SAMPLES


def text(name, path, trains, **sizes):
    from transformers import AutoConfig, AutoModelForSequenceClassification

    if QUICK:
        sizes = {"hidden_size": 24, "intermediate_size": 24, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 12, "pad_token_id": 0, "use_cache": False}
    config = AutoConfig.for_model(name, **sizes)
    model = AutoModelForSequenceClassification.from_config(config).train()
    freezable.train_only(model, [f"{path}[-2:]", trains])
    top = copy.deepcopy(model)
    top.set_submodule(path, top.get_submodule(path)[-2:])
    if name == "bert":
        top.bert.embeddings.forward = lambda inputs_embeds, **_: inputs_embeds
    ids = [torch.randint(1, 1000, (length,)) for length in torch.randint(16, 97, (SAMPLES,))]
    states = [torch.randn(len(one), config.hidden_size) for one in ids]

    def collate(key, samples):
        def batch(rows):
            mask = pad_sequence([ids[i] for i in rows], batch_first=True).sign()
            return {key: pad_sequence([samples[i] for i in rows], True), "attention_mask": mask}

        return batch

    title = f"The top 2 of 12 layers of a {name}, on 16 to 96 tokens with dynamic padding"
    inputs, features = collate("input_ids", ids), collate("inputs_embeds", states)
    top_layers(title, model, inputs, top, features, layers=path, mask="attention_mask")


def bert():
    text("bert", "bert.encoder.layer", "bert.pooler, classifier")


def llama():
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8}
    text("llama", "model.layers", "model.norm, score", **sizes)


def layer4():
    model, images = resnet()
    freezable.train_only(model, "layer4, fc")
    top = nn.Sequential(model.layer4, model.avgpool, nn.Flatten(), model.fc)
    stored = torch.randn(SAMPLES, model.layer4[0].conv1.in_channels, SIDE // 16, SIDE // 16)
    inputs, features, layers = images.__getitem__, stored.__getitem__, "layer1, layer2, layer3"
    top_layers("layer4 of a ResNet", model, inputs, top, features, layers=layers)


def entries():
    counts = (100, 1000) if QUICK else (1000, 100_000)
    print(f"A hit of 16 samples with {counts[1]:,} entries, against {counts[0]:,}")
    with tempfile.TemporaryDirectory() as folder:
        for place in ("in memory", "in a file"):
            hits, caches = {}, []
            for count in counts:
                module, data = freezable.freeze(nn.Linear(16, 256)), torch.randn(count, 16)
                path = Path(folder, str(count)) if place == "in a file" else None
                caches.append(freezable.cache_outputs(module, path=path))
                for batch in data.split(2000):
                    module(batch)
                batches = itertools.cycle(data[torch.randperm(count)].split(16))
                hits[count] = lambda module=module, batches=batches: module(next(batches))
            few, many = medians(hits, 5 if QUICK else 300).values()
            show(f"{place}, as slow", many / few, few, many)
            for cache in caches:
                cache.remove()


torch.manual_seed(0)
print(f"{torch.get_num_threads()} CPU threads")
for part in (probe, bert, llama, layer4, entries):
    if part.__name__ in sys.argv or not set(sys.argv[1:]) - {"--quick"}:
        part()
