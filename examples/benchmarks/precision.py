"""What the last two layers of a language model learn in bfloat16, when upcast, and in float32.

It also measures the time and the memory in which a whole upcast model is rounded back.
Downloads HuggingFaceTB/SmolLM2-135M (270 MB). With the argument `tiny`, it uses a random model.
"""

import copy
import statistics
import sys
import time

import torch
import transformers

import freezable

NAME, STEPS, RATE = "HuggingFaceTB/SmolLM2-135M", 20, 2e-5
TEXT = (
    "The keeper of the lighthouse at Vell wrote down every ship that passed, with its flag and the "
    "hour. In winter few came, so he counted gulls instead, and sent the figures to the ministry, "
    "which filed them under shipping and never asked."
)


def load():
    if sys.argv[1:] == ["tiny"]:
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=3, **sizes)
        return transformers.LlamaForCausalLM(config).bfloat16(), torch.randint(32, (1, 8))
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    return model, tokenizer(TEXT, return_tensors="pt").input_ids


def judge(model, tokens):
    """The loss in float32, so that every run is measured alike."""
    with torch.no_grad():
        return copy.deepcopy(model).float()(tokens, labels=tokens).loss.item()


def run(kind, base, tokens):
    model = freezable.train_only(copy.deepcopy(base), "model.layers[-2:]")
    if kind == "float32":
        model.float()
    elif "upcast" in kind:
        handle = freezable.upcast_trainable(model)
    optimizer, first = torch.optim.AdamW(model.parameters(), lr=RATE), judge(model, tokens)
    for _ in range(STEPS):
        with torch.autocast("cpu", torch.bfloat16, enabled="upcast" in kind):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    size = sum(param.nbytes for param in model.parameters())
    if kind == "upcast, remove()":
        handle.remove()
    elif kind == "upcast, to nearest":
        model = copy.deepcopy(model).bfloat16()
    return first - judge(model, tokens), size


def ways_back(base):
    """Two models in which every value has moved, each with its way back to bfloat16."""
    handle = freezable.upcast_trainable(model := copy.deepcopy(base))
    for param in model.parameters():
        param.data *= 1.001
    return model, {"cast": copy.deepcopy(model).bfloat16, "remove()": handle.remove}


def time_rounding(base):
    seconds = {"cast": [], "remove()": []}
    for _ in range(5):
        _model, ways = ways_back(base)
        for name, way in ways.items():
            start = time.perf_counter()
            way()
            seconds[name].append(time.perf_counter() - start)
    cast, ours = map(statistics.median, seconds.values())
    print(f"rounding every weight takes {ours:.2f} s, {ours / cast:.1f}x a plain cast")


def weigh_rounding(base):
    """The most that torch's allocator holds during `remove()`, above what it held before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        _model, ways = ways_back(base)
        with torch.profiler.record_function("rounding"):
            ways["remove()"]()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    start = [event.name() for event in events].index("rounding")
    sizes = torch.tensor([event.nbytes() for event in events[start:]])
    print(f"rounding takes {sizes.cumsum(0).max() / 2**20:.0f} MiB beside the weights")


torch.manual_seed(0)
base, tokens = load()
kinds = ("float32", "bfloat16", "upcast", "upcast, remove()", "upcast, to nearest")
results = {kind: run(kind, base, tokens) for kind in kinds}
full_fall, full_size = results["float32"]
for kind, (fall, size) in results.items():
    print(
        f"{kind:<19} loss fell by {fall:.3f}, {fall / full_fall:6.1%} of float32's; "
        f"{size / 2**20:.0f} MiB of weights in training, {size / full_size:.2f}x"
    )
time_rounding(base)
weigh_rounding(base)
