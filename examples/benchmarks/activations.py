"""Memory and time of a step through a frozen model, with and without `trim_activations`.

    python examples/benchmarks/activations.py [rounds] [quick] [--device cuda]

Memory is what torch's allocator has handed out and not got back, beyond the model and its input:
after the forward pass ("held"), at most between two operations ("peak"), and at most at any moment
("with scratch"), which adds what kernels borrow while they run. Each comes with how many times less
than torch's it is. An accelerator's allocator cannot tell the last two apart, so there both include
the scratch memory. There, batches have 32 images instead of 2.
"""

import copy
import gc
import itertools
import sys

import peft
import torch
import torchvision
import transformers
from timing import medians, take_device
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

import freezable

DEVICE = take_device()
ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 5
QUICK = "quick" in sys.argv
IMAGES = 2 if DEVICE.type == "cpu" else 32
torch.backends.cudnn.deterministic = True  # or torch's own gradients would vary


def measure(forward, leaves):
    """The bytes held, at the peak and with scratch, and the gradients."""
    if DEVICE.type == "cpu":
        return measure_with_profiler(forward, leaves)
    allocator = torch.get_device_module(DEVICE)
    gc.collect()  # or what it frees during the pass would count as a saving
    allocator.reset_peak_memory_stats()
    before = allocator.memory_allocated()
    loss = forward()
    held = allocator.memory_allocated() - before
    gradients = torch.autograd.grad(loss, leaves)
    highest = allocator.max_memory_allocated() - before
    return (held, highest, highest), gradients


def measure_with_profiler(forward, leaves):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        loss = forward()
        with torch.autograd.profiler.record_function("backward"):
            gradients = torch.autograd.grad(loss, leaves)
    alive = peak = highest = busy_until = 0
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.start_ns() > busy_until:
            peak = max(peak, alive)
        if event.name() == "[memory]":
            alive += event.nbytes()
            highest = max(highest, alive)
        elif event.name().startswith("aten::"):
            busy_until = max(busy_until, event.end_ns())
        elif event.name() == "backward":
            held = alive
    return (held, peak, highest), gradients


def report(title, contenders):
    """Each contender is a function that returns a loss, and the tensors to differentiate by."""
    steps = {
        name: lambda forward=forward, leaves=leaves: torch.autograd.grad(forward(), leaves)
        for name, (forward, leaves) in contenders.items()
    }
    times = medians(steps, ROUNDS, device=DEVICE)
    results = {name: measure(*contender) for name, contender in contenders.items()}
    plain_sizes, plain_gradients = results["torch"]
    print(f"\n{title}\n{'MiB':16}{'held':>16}{'peak':>16}{'with scratch':>16}{'time':>8}")
    for name, (sizes, gradients) in results.items():
        cells = [f"{n / 2**20:9.2f}{plain / n:6.1f}x" for n, plain in zip(sizes, plain_sizes)]
        exact = all(map(torch.equal, gradients, plain_gradients))
        print(
            f"{name:16}{''.join(cells)}{times[name] / times['torch']:7.2f}x",
            " bit-identical" if exact else " other gradients",
        )


def trimmed(model):
    twin = copy.deepcopy(model)
    freezable.trim_activations(twin)
    return twin


def vision(title, *stages):
    """Checkpointing gets about the square root of the number of stages as its segments."""
    model = freezable.freeze(nn.Sequential(*stages)).to(DEVICE)
    image = torch.randn(IMAGES, 3, *[32 if QUICK else 224] * 2, device=DEVICE, requires_grad=True)
    segments, stable = round(len(model) ** 0.5), copy.deepcopy(model)
    for stage in stable:  # a segment cannot begin by overwriting its input
        stage.inplace = False
    models = {
        "torch": model,
        "checkpointing": lambda x: checkpoint_sequential(stable, segments, x, use_reentrant=False),
    }
    models["trim_activations"] = trimmed(model)
    report(title, {name: (lambda m=m: m(image).sum(), [image]) for name, m in models.items()})


def language(title, dtype):
    width, depth, length = (32, 1, 8) if QUICK else (128, 4, 64)
    config = transformers.LlamaConfig(
        vocab_size=8 * width,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=depth,
        num_attention_heads=8,
        use_cache=False,
    )
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    llama = transformers.LlamaForCausalLM(config).to(DEVICE, dtype)
    model = peft.get_peft_model(llama, lora).train()
    checkpointed = copy.deepcopy(model)
    checkpointed.activation_checkpointing_enable()
    tokens = torch.randint(config.vocab_size, (1, length), device=DEVICE)

    def contender(model):
        def forward():
            with torch.autocast(DEVICE.type, torch.bfloat16):
                return model(tokens, labels=tokens).loss

        return forward, [*freezable.select(model, trainable=True).values()]

    models = {"torch": model, "checkpointing": checkpointed, "trim_activations": trimmed(model)}
    report(title, {name: contender(model) for name, model in models.items()})
    if dtype == torch.float32:
        linear = freezable.select(model, nn.Linear, trainable=False).values()
        print(f"copies of all frozen weights take {sum(w.numel() for w in linear) / 2**19:.2f} MiB")


torch.manual_seed(0)
if not QUICK:
    net = torchvision.models.resnet50()
    stem = nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool)
    blocks = [*net.layer1, *net.layer2, *net.layer3, *net.layer4]
    vision("ResNet-50", stem, *blocks, nn.Sequential(net.avgpool, nn.Flatten(), net.fc))
    vision("VGG-16 features", *torchvision.models.vgg16().features)
net = torchvision.models.efficientnet_b0()
blocks = [net.features[0], *itertools.chain(*net.features[1:-1]), net.features[-1]]
vision("EfficientNet-B0", *blocks, nn.Sequential(net.avgpool, nn.Flatten(), net.classifier))
language("Llama in float32 with LoRA, under autocast", torch.float32)
language("Llama in bfloat16 with LoRA, under autocast", torch.bfloat16)
