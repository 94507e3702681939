"""`compress_frozen` and `offload_frozen`, beside BAdam, LoRA, QLoRA and layer-wise casting.

    python storage.py held|resident|speed|autocast|learning|computed [tiny]

    held      SmolLM2-135M under each recipe: weights, gradients and optimizer state
    resident  a Llama of 1.1 billion parameters with LoRA: the memory of the process (Linux)
    speed     a step of SmolLM2-135M on 256 and on 1,024 tokens
    autocast  the same for a float32 model, whose frozen part is kept in bfloat16
    learning  how far the held-out loss falls, judged with the exact weights
    computed  an 8B Llama under a rotation, computed with `measure` under fake tensors

Downloads HuggingFaceTB/SmolLM2-135M (270 MB), or with `tiny` uses random models. Needs peft and
bitsandbytes. BAdam and layer-wise casting take part if `pip install badam diffusers` has been run.
"""

import copy
import functools
import gc
import importlib.util
import multiprocessing
import sys
import tempfile
import threading
from pathlib import Path

import bitsandbytes
import torch
import transformers
from rotation import BADAM, TINY, Run, held_out_loss, load, mebibytes_held, top_layers
from timing import medians
from torch._subclasses import FakeTensorMode
from torch.optim.optimizer import register_optimizer_step_post_hook

import freezable

OURS = {
    "int8": freezable.compress_frozen,
    "offloaded": freezable.offload_frozen,
    "bfloat16": functools.partial(freezable.compress_frozen, dtype=torch.bfloat16),
}
CASTING = ["LoRA, layer-wise casting"] if importlib.util.find_spec("diffusers") else []
ROTATIONS = ["Rotation", "Rotation, int8", "Rotation, offloaded", *BADAM]
ADAPTERS = ["LoRA", "LoRA, int8", "LoRA, offloaded", "LoRA, QLoRA", *CASTING]
TOP_LAYERS = ["top two layers", "top two layers, int8"]
FIVE_LAYERS = "Rotation, count=5"


def quantise(model):
    """Give the layers the 4-bit weights of QLoRA."""
    layers = model.model.layers
    for name, old in list(layers.named_modules()):
        if isinstance(old, torch.nn.Linear):
            sizes = old.in_features, old.out_features
            new = bitsandbytes.nn.Linear4bit(*sizes, False, torch.bfloat16, quant_type="nf4")
            new.weight.data = old.weight.data
            layers.set_submodule(name, new.to("cpu"))
    model.is_loaded_in_4bit = True  # by which peft picks its layers


def start(name, model, every=2, rate=2e-5):
    """A run of the contender with this name, and its handle if it is one of ours."""
    kind, _, storage = name.partition(", ")
    if storage == "QLoRA":
        quantise(model)
    run = Run(kind, model, every, rate, count=5 if name == FIVE_LAYERS else 1)
    if name in TOP_LAYERS:
        freezable.train_only(model, "model.layers[-2:]")
        run.upcast = freezable.upcast_trainable(model)
        run.is_mixed = True
    if storage == "layer-wise casting":
        from diffusers.hooks import apply_layerwise_casting

        skipped = ("lora_", "norm")
        apply_layerwise_casting(model.model.layers, torch.float8_e4m3fn, torch.bfloat16, skipped)
    return run, OURS[storage](run.model) if storage in OURS else None


def held():
    """Counted as each step ends. A rotation takes a round of one-step turns, and one step more.

    The embedding is frozen in every recipe. `docs/figures/draw.py` reads what this prints.
    """
    base, pieces = load()
    for name in ["full in float32", *TOP_LAYERS, FIVE_LAYERS, *ROTATIONS, *ADAPTERS]:
        (run, _), sizes = start(name, copy.deepcopy(base), every=1), []

        def count(optimizer, *_, run=run, sizes=sizes):
            if type(optimizer) is torch.optim.AdamW:
                sizes.append(mebibytes_held(run.model, optimizer))

        steps = len(base.model.layers) + 1 if name in (FIVE_LAYERS, *ROTATIONS) else 1
        with register_optimizer_step_post_hook(count):
            for ids in pieces[:steps, :, :8]:
                run.step(input_ids=ids, labels=ids)
        print(f"{name:<26}holds at most {max(sizes):4.0f} MiB", flush=True)


def mebibytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def peak_allocated(function):
    """Call a function. Returns its result, and the most memory, beside mapped files, meanwhile."""
    samples, done = [mebibytes("RssAnon")], threading.Event()

    def watch():
        while not done.wait(0.002):
            samples.append(mebibytes("RssAnon"))

    threading.Thread(target=watch).start()
    try:
        return function(), max(samples)
    finally:
        done.set()


def llama(width, depth, inner, heads, vocabulary):
    if TINY:
        width, depth, inner, heads = 256, 2, 256, 2
    return transformers.LlamaConfig(
        hidden_size=width,
        num_hidden_layers=depth,
        intermediate_size=inner,
        num_attention_heads=width // 64,
        num_key_value_heads=heads,
        vocab_size=vocabulary,
    )


def write_llama(folder):
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(llama(2048, 22, 5632, 4, 32_000)).bfloat16()
    for param in model.to_empty(device="cpu").parameters():
        param.data.uniform_(-0.03, 0.03)
    model.save_pretrained(folder)


def resident_of(name, folder, results):
    empty, empty_allocated = mebibytes("VmRSS"), mebibytes("RssAnon")

    def prepare():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        model.gradient_checkpointing_enable()
        return start(name, model)[0]

    run, preparing = peak_allocated(prepare)
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    for ids in torch.randint(32_000, (2, 1, 256)):
        run.step(input_ids=ids, labels=ids)
    stepping = mebibytes("VmHWM")
    with tempfile.TemporaryDirectory() as saved:
        _, saving = peak_allocated(lambda: run.model.get_base_model().save_pretrained(saved))
    results.put((stepping - empty, preparing - empty_allocated, saving - empty_allocated))


def resident():
    """Each contender has a process of its own. All figures are beyond its empty start."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        writer = context.Process(target=write_llama, args=(folder,))
        writer.start()
        writer.join()
        plain = None
        for name in ADAPTERS:
            results = context.SimpleQueue()
            process = context.Process(target=resident_of, args=(name, folder, results))
            process.start()
            process.join()
            if process.exitcode:
                print(f"{name:<26}failed")
                continue
            stepping, preparing, saving = results.get()
            plain = plain or stepping
            print(
                f"{name:<26}resident in steps {stepping:5.0f} MiB, {stepping / plain:.2f}x; "
                f"allocated to prepare {preparing:5.0f}, and to save {saving:5.0f}",
                flush=True,
            )


def time_steps(runs, pieces, length, rounds):
    """Print each run's time for a step, as a multiple of the first one's."""
    ids = pieces.flatten()[None, : length // 32 if TINY else length]
    steps = {name: functools.partial(run.step, input_ids=ids, labels=ids) for name, run in runs}
    seconds = medians(steps, rounds)
    plain = next(iter(seconds.values()))
    for name, own in seconds.items():
        print(f"{name:<26}{length:5} tokens {own:6.3f} s a step, {own / plain:.2f}x", flush=True)


def speed():
    """The rotations stay in the turn of the middle layer, which costs what a mean one does.

    BAdam cannot start there, so `rotation.py speed` times it, over a whole round.
    """
    base, pieces = load()
    for names in (ADAPTERS, ROTATIONS[:3]):
        runs = [(name, start(name, copy.deepcopy(base), every=1000)[0]) for name in names]
        for _, run in runs:
            run.steps = len(base.model.layers) // 2 * 1000
        gc.freeze()
        time_steps(runs, pieces, 256, rounds=5)
        time_steps(runs, pieces, 1024, rounds=3)


def autocast():
    base, pieces = load()
    base.float()
    for param in base.parameters():  # so that it has digits which bfloat16 cannot hold
        param.data *= 1 + 1e-3 * torch.rand_like(param)
    runs = [(name, start(name, copy.deepcopy(base))[0]) for name in ("LoRA", "LoRA, bfloat16")]
    time_steps(runs, pieces, 256, rounds=5)
    time_steps(runs, pieces, 1024, rounds=2)
    plain, ours = (freezable.fingerprint(run.model) for _, run in runs)
    print(f"bit-identical after training: {plain == ours}")


def learning():
    """The top four layers, for 80 steps at 1e-3. Each kind is compared with its own plain run."""
    base, data = top_layers()
    first = held_out_loss(copy.deepcopy(base), data)
    for names in (["Rotation", "Rotation, int8"], ["LoRA", "LoRA, int8", *ADAPTERS[3:]]):
        plain = None
        for name in names:
            run, handle = start(name, copy.deepcopy(base), every=10, rate=1e-3)
            for x, ids in data[:80]:
                run.step(inputs_embeds=x, labels=ids)
            if handle:
                handle.remove()
            if run.rotation:
                run.upcast.remove()
            else:  # the other libraries cannot give the weights back
                adapters = {k: v for k, v in run.model.state_dict().items() if "lora_" in k}
                run = Run("LoRA", copy.deepcopy(base), 10)
                run.model.load_state_dict(adapters, strict=False)
            fall = first - held_out_loss(run.model, data)
            plain = plain or fall
            print(f"{name:<26}held-out loss fell by {fall:.4f}, {fall / plain:4.0%}", flush=True)


def computed():
    """The turn of the lowest layer, whose backward pass is the longest. Nothing is really run."""
    config = llama(4096, 32, 14336, 8, 128_256)
    config.num_attention_heads, config.head_dim = config.hidden_size // 128, 128
    for name in ROTATIONS[:3]:
        with FakeTensorMode():
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            model.gradient_checkpointing_enable()
            (run, _), ids = start(name, model, every=2), torch.zeros(1, 1024, dtype=torch.long)
            run.steps = 2 * (config.num_hidden_layers - 1)
            run.step(input_ids=ids, labels=ids)
            with freezable.measure(run.model, run.optimizer) as cost:
                run.step(input_ids=ids, labels=ids)
        weights, peak = cost.weights / 2**30, cost.peak / 2**30
        print(f"{name:<26}computed: weights {weights:5.2f} GiB, peak {peak:5.2f} GiB", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (held, resident, speed, autocast, learning, computed)}
    parts.get("".join(sys.argv[1:2]), lambda: sys.exit(__doc__))()
