"""What a step of an 8B Llama on 1,024 tokens costs under a rotation, LoRA and full fine-tuning.

    python examples/benchmarks/costs.py [tiny]

Needs transformers and peft. The figures are computed with fake tensors, and not run: nothing is
downloaded or allocated. They leave out kernels' scratch memory and the allocator's overhead.

Each recipe uses AdamW under bfloat16 autocast. What trains is float32, and the rest is bfloat16.
The rotation is measured in its most expensive turn, that of the lowest layer. The batch is one
sequence without padding, so attention needs no mask.
"""

import sys

import peft
import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily

import freezable
from freezable.transformers import trim_backward

TINY = sys.argv[1:] == ["tiny"]
TOKENS = 1024
SIZES = {  # those of Llama 3 8B
    "vocab_size": 256 if TINY else 128256,
    "hidden_size": 128 if TINY else 4096,
    "intermediate_size": 256 if TINY else 14336,
    "num_hidden_layers": 2 if TINY else 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def llama(dtype):
    config = transformers.LlamaConfig(**SIZES, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def rotation():
    model = llama(torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters())
    freezable.Rotation("model.layers", every=50, order="ascending").apply(model, 0, optimizer)
    freezable.upcast_trainable(model)
    return model, optimizer


def lora():
    # peft calls `to()`, which torch refuses for fake parameters.
    config = peft.LoraConfig(r=16, target_modules="all-linear")
    with unset_fake_temporarily(), torch.device("meta"):
        model = peft.get_peft_model(llama(torch.bfloat16), config)
    model.to_empty(device="cpu")
    return model, torch.optim.AdamW(model.parameters())


def full():
    model = llama(torch.float32)
    return model, torch.optim.AdamW(model.parameters())


def cost_of(model, optimizer):
    """Of the second step, in which the optimizer's state exists from the start."""
    tokens = torch.zeros(1, TOKENS, dtype=torch.long)

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    with freezable.measure(model, optimizer) as cost:
        step()
    return cost


COLUMNS = ("weights", "gradients", "optimizer", "activations", "peak")
RECIPES = {"rotation": rotation, "LoRA, rank 16": lora, "full fine-tuning": full}
print(f"{'GiB, computed and not run':<32}", *(f"{name:>11}" for name in (*COLUMNS, "TFLOP")))
for checkpointing in (False, True):
    for name, build in RECIPES.items():
        with FakeTensorMode(allow_non_fake_inputs=True):
            model, optimizer = build()
            if checkpointing:
                model.gradient_checkpointing_enable({"use_reentrant": False})
                trim_backward(model)
            cost = cost_of(model, optimizer)
        figures = [getattr(cost, column) / 2**30 for column in COLUMNS]
        figures.append((cost.forward_flops + cost.backward_flops) / 1e12)
        label = f"{name}, checkpointed" if checkpointing else name
        print(f"{label:<32}", *(f"{figure:11.2f}" for figure in figures), flush=True)
