"""Time and peak memory of a checkpointed step, in stock transformers and with `trim_backward`.

    python examples/benchmarks/backward.py [rounds] [quick]

A step is a forward and a backward pass. The peak is the most that torch's allocator has handed out
at any moment of it, beyond the model and its input.
"""

import copy
import itertools
import sys

import peft
import torch
import transformers
from timing import medians

import freezable
from freezable.transformers import trim_backward

ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 7
WIDTH, LENGTH, IMAGE = (16, 8, 32) if "quick" in sys.argv else (256, 128, 192)
SIZES = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_attention_heads": 4}
TEXT = {**SIZES, "vocab_size": 512}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=16, **TEXT))


def llava():
    vision = {"num_hidden_layers": 12, "image_size": IMAGE, "patch_size": 16, **SIZES}
    config = transformers.LlavaConfig(
        text_config={"model_type": "llama", "num_hidden_layers": 4, **TEXT},
        vision_config={"model_type": "clip_vision_model", **vision},
        image_token_index=0,
    )
    return transformers.LlavaForConditionalGeneration(config)


def peak(step):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]")) / 2**20


def report(title, stock, tokens, **inputs):
    trimmed = copy.deepcopy(stock)
    trim_backward(trimmed)

    def stepper(model):
        model.activation_checkpointing_enable()
        model.train()

        def step():
            model(input_ids=tokens, labels=tokens, use_cache=False, **inputs).loss.backward()
            gradients = [p.grad for p in model.parameters() if p.grad is not None]
            model.zero_grad()
            return gradients

        return step

    steps = {"stock": stepper(stock), "trimmed": stepper(trimmed)}
    before, after = medians(steps, ROUNDS).values()
    peaks = [peak(step) for step in steps.values()]
    pairs = zip(steps["stock"](), steps["trimmed"](), strict=True)
    print(
        f"{title:<34}{before / after:5.2f}x as fast ({before * 1e3:5.0f} ms -> {after * 1e3:5.0f} "
        f"ms)  peak {peaks[0]:5.1f} -> {peaks[1]:5.1f} MiB  "
        + ("bit-identical" if all(torch.equal(*pair) for pair in pairs) else "DIFFERENT")
    )


torch.manual_seed(0)
text = torch.randint(1, 512, (2, LENGTH))
report("Top 2 of 16 layers", freezable.train_only(llama(), "model.layers[-2:]"), text)
lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], layers_to_transform=[12, 13, 14, 15])
report("LoRA on the last 4 of 16", peft.get_peft_model(llama(), lora), text)
report(
    "Frozen vision tower, 12 + 4 layers",
    freezable.freeze(llava(), "model.vision_tower"),
    torch.cat([text.new_zeros(2, (IMAGE // 16) ** 2), text[:, :8]], 1),
    pixel_values=torch.randn(2, 3, IMAGE, IMAGE),
)
report("The first layer trains", freezable.train_only(llama(), "model.layers[0]"), text)
