"""What `cache_outputs` saves: python examples/benchmarks/cache.py [--quick] [part ...]

The parts are resnet, bert, entries and checksum. The first two time whole epochs of a shuffled
linear probe, beside features that were extracted by hand, and beside torchcache if it is installed.
"""

import importlib.util
import itertools
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from timing import medians
from torch import nn

import freezable
from freezable._model._checksum import checksums

QUICK = "--quick" in sys.argv
BATCH, BATCHES = (2, 2) if QUICK else (16, 12)


def show(title, ratio, *seconds):
    print(f"  {title:<60}{ratio:9.2f}x  ({' -> '.join(f'{s * 1e3:,.2f} ms' for s in seconds)})")


def probe(name, backbone, data, features, rival=None):
    """`features(backbone, batch)` is what the head gets."""
    freezable.freeze(backbone)
    extracted = torch.cat([features(backbone, batch) for batch in data.split(BATCH)])
    head, labels = nn.Linear(extracted.shape[1], 10), torch.randint(10, (len(data),))
    optimizer = torch.optim.SGD(head.parameters(), 0.01)

    def step(module, rows):
        start = time.perf_counter()
        optimizer.zero_grad()
        x = extracted[rows] if module is None else features(module, data[rows])
        nn.functional.cross_entropy(head(x), labels[rows]).backward()
        optimizer.step()
        return time.perf_counter() - start

    def epochs(count, modules):
        """The mean time of a step. The contenders take turns at each batch."""
        batches = [rows for _ in range(count) for rows in torch.randperm(len(data)).split(BATCH)]
        times = torch.tensor([[step(m, rows) for m in modules.values()] for rows in batches])
        return dict(zip(modules, times.mean(0).tolist()))

    with tempfile.TemporaryDirectory() as folder:
        ours = {"in memory": nn.Sequential(backbone), "in a file": nn.Sequential(backbone)}
        paths = [None, Path(folder, "cache")]
        caches = [freezable.cache_outputs(m.eval(), path=p) for m, p in zip(ours.values(), paths)]
        contenders = {**ours, **({"torchcache": rival} if rival else {})}
        first = epochs(1, {"none": backbone, **contenders})
        later = epochs(1 if QUICK else 3, {**contenders, "extracted by hand": None})
        assert all(cache.misses == len(data) for cache in caches)
        for cache in caches:
            cache.remove()
    none = first.pop("none")
    print(f"{name}, batch {BATCH}; times are for one step")
    for title, seconds in first.items():
        show(f"first epoch, {title}, as slow", seconds / none, none, seconds)
    for title, seconds in later.items():
        show(f"later epochs with their checks, {title}, as fast", none / seconds, none, seconds)


def resnet():
    from torchvision.models import resnet18, resnet50

    backbone, side, rival = *((resnet18(), 32) if QUICK else (resnet50(), 224)), None
    backbone.fc = nn.Identity()
    if importlib.util.find_spec("torchcache"):
        from torchcache import torchcache

        @torchcache()
        class Rival(nn.Module):
            def __init__(self):
                super().__init__()
                self.backbone = backbone

            def forward(self, x):
                return self.backbone(x)

        freezable.freeze(backbone)
        rival = Rival()
    images = torch.randn(BATCH * BATCHES, 3, side, side)
    probe("ResNet-18" if QUICK else "ResNet-50", backbone, images, lambda m, x: m(x), rival)


def bert():
    from transformers import BertConfig, BertModel

    config = BertConfig(**{"num_hidden_layers": 1, "vocab_size": 1000} if QUICK else {})
    ids = torch.randint(1000, (BATCH * BATCHES, 128))
    probe("BERT, 128 tokens", BertModel(config), ids, lambda m, x: m(x).last_hidden_state[:, 0])


def entries():
    warnings.filterwarnings("ignore", "cache_outputs.* no faster")  # the module is tiny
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


def checksum():
    weights = [torch.randn(3072, 768) for _ in range(2 if QUICK else 46)]
    contenders = {
        "sum": lambda: [weight.sum() for weight in weights],
        "checksum": lambda: checksums(enumerate(weights)),
    }
    reading, checking = medians(contenders, 1 if QUICK else 9).values()
    print(f"Checking {sum(weight.nbytes for weight in weights) / 1e6:.0f} MB of weights")
    show("against reading them for a sum, as slow", checking / reading, reading, checking)


torch.manual_seed(0)
print(f"{torch.get_num_threads()} CPU threads")
for part in (resnet, bert, entries, checksum):
    if part.__name__ in sys.argv or not set(sys.argv[1:]) - {"--quick"}:
        part()
