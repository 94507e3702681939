"""What the last two layers of a language model learn in bfloat16, when upcast, and in float32.

Downloads HuggingFaceTB/SmolLM2-135M (270 MB). With the argument `tiny`, it uses a random model.
"""

import copy
import sys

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
    elif kind == "upcast":
        freezable.upcast_trainable(model)
    before = {param: param.detach().clone() for param in model.parameters() if param.requires_grad}
    optimizer, first = torch.optim.AdamW(list(before), lr=RATE), judge(model, tokens)
    for _ in range(STEPS):
        with torch.autocast("cpu", torch.bfloat16, enabled=kind == "upcast"):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    moved = sum((param != old).sum() for param, old in before.items())
    size = sum(param.nbytes for param in model.parameters())
    return first - judge(model, tokens), size, moved / freezable.num_trainable(model)


torch.manual_seed(0)
base, tokens = load()
results = {kind: run(kind, base, tokens) for kind in ("float32", "bfloat16", "upcast")}
full_fall, full_size, _ = results["float32"]
for kind, (fall, size, moved) in results.items():
    print(
        f"{kind:<9} loss fell by {fall:.3f}, {fall / full_fall:4.0%} of float32's; {moved:6.1%} "
        f"moved; {size / 2**20:.0f} MiB of weights, {size / full_size:.2f}x"
    )
