"""Real architectures and adapters under compress_frozen and offload_frozen, against plain ones."""

import copy

import bitsandbytes
import peft
import pytest
import safetensors.torch
import torch
import torchvision
import transformers as hf
from support.models import assert_equal, weights
from support.stored import WAYS, assert_same_values, error, stored_names
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import freezable

pytestmark = pytest.mark.filterwarnings("ignore", "error::freezable.FreezableWarning")
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES["num_attention_heads"] = 2
TEXT = {**SIZES, "vocab_size": 96, "bos_token_id": 1, "eos_token_id": 2}


def text():
    ids = (torch.arange(16) * 5 + 3).view(2, 8)
    return {"input_ids": ids, "labels": ids}


def pictures():
    return torch.linspace(-40, 40, 2 * 3 * 32 * 32).sin().view(2, 3, 32, 32)


def llama(**options):
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, **options))


def experts(implementation):
    config = hf.MixtralConfig(**TEXT, num_key_value_heads=2, num_local_experts=2)
    return hf.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)


def t5():
    sizes = {"d_model": 64, "d_ff": 64, "d_kv": 32, "num_heads": 2, "num_layers": 1}
    config = hf.T5Config(vocab_size=96, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


def convnet():
    block = torchvision.models.resnet.BasicBlock
    layers = [nn.Conv2d(3, 32, 3, 4), block(32, 32), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(32, 128))


class Denoiser(nn.Module):
    """A diffusion model's text encoder, and a small network that is conditioned on it."""

    def __init__(self):
        super().__init__()
        self.text_encoder = hf.CLIPTextModel(hf.CLIPTextConfig(**TEXT))
        self.net = nn.Linear(64, 4)

    def forward(self, input_ids, labels):
        return self.net(self.text_encoder(input_ids).last_hidden_state)


#: For each: how to build it, what trains, and its inputs.
MODELS = {
    "llama": (llama, "class:*Norm", text),
    "tied": (lambda: llama(tie_word_embeddings=True), "class:*Norm", text),
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=96, n_embd=64, n_layer=1, n_head=2)),
        "class:*Norm",
        text,
    ),
    "t5": (t5, "class:*Norm", text),
    "experts in a loop": (lambda: experts("eager"), "class:*Norm", text),
    "grouped experts": (lambda: experts("grouped_mm"), "class:*Norm", text),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=32, patch_size=4)),
        "class:*Norm",
        lambda: {"pixel_values": pictures(), "labels": torch.tensor([0, 1])},
    ),
    "convnet": (convnet, "[0]", lambda: {"input": pictures()}),
    "text encoder": (Denoiser, "net", text),
}


def gradients(model, inputs, device, autocast):
    torch.manual_seed(0)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        output = model(**{name: value.to(device) for name, value in inputs.items()})
    loss = output.float().square().mean() if isinstance(output, torch.Tensor) else output.loss
    loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


def check_against_the_plain_model(name, device):
    build, trains, inputs = MODELS[name]
    twin = freezable.train_only(build(), trains).eval()
    for way, autocast in (("int8", False), ("offloaded", False), ("bfloat16", True)):
        twin.zero_grad()
        model = copy.deepcopy(twin).cpu()
        handle = WAYS[way](model)
        assert stored_names(model)
        found, exact = (gradients(m.to(device), inputs(), device, autocast) for m in (model, twin))
        assert 0 < error(found, exact) < 0.1 if way == "int8" else torch.equal(found, exact)
        assert freezable.fingerprint(model) == freezable.fingerprint(twin)
        handle.remove()
        assert_same_values(model, twin)


@pytest.mark.parametrize("name", MODELS)
def test_gradients_are_those_of_the_plain_model(name):
    check_against_the_plain_model(name, "cpu")


@pytest.mark.slow
# The simulated device has no `histc` for the integers that grouped experts give it.
@pytest.mark.parametrize("name", [name for name in MODELS if name != "grouped experts"])
def test_gradients_are_those_of_the_plain_model_on_a_second_device(name, accelerator):
    check_against_the_plain_model(name, accelerator)


@pytest.mark.parametrize("way", WAYS)
def test_a_tied_model_is_loaded_saved_and_resized_without_loss(way, tmp_path):
    twin = llama(tie_word_embeddings=True)
    twin.save_pretrained(tmp_path / "base")
    model = freezable.freeze(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    WAYS[way](model)
    model.generate(text()["input_ids"], max_new_tokens=2)
    model.save_pretrained(tmp_path / "again")
    files = [tmp_path / folder / "model.safetensors" for folder in ("base", "again")]
    assert_equal(*map(safetensors.torch.load_file, files))
    for one in (model, twin):
        torch.manual_seed(0)
        one.resize_token_embeddings(100, mean_resizing=False)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_values(model, twin)


ADAPTERS = {
    "lora": lambda **to: peft.LoraConfig(r=2, init_lora_weights=False, **to),
    "dora": lambda **to: peft.LoraConfig(r=2, init_lora_weights=False, use_dora=True, **to),
    "pissa": lambda **to: peft.LoraConfig(r=2, init_lora_weights="pissa", **to),
    "oft": lambda **to: peft.OFTConfig(r=0, oft_block_size=8, init_weights=False, **to),
    "hra": lambda **to: peft.HRAConfig(r=2, init_weights=False, **to),
    "ia3": lambda **to: peft.IA3Config(init_ia3_weights=False, feedforward_modules=[], **to),
}


@pytest.mark.parametrize("first", ["adapter", "compression"])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_merging_an_adapter_gives_what_it_gives_in_the_plain_model(adapter, first):
    def merged(compress):
        model = freezable.freeze(llama()) if first == "compression" else llama()
        if first == "compression":
            compress(model)
        model = peft.get_peft_model(model, ADAPTERS[adapter](target_modules=["q_proj", "up_proj"]))
        if first == "adapter":
            compress(model)
        model(**text()).loss.backward()
        model.merge_adapter()
        with model.disable_adapter():
            model(**text())  # which unmerges, inside `forward`
        return model.merge_and_unload()

    handles = []
    model = merged(lambda model: handles.append(freezable.compress_frozen(model)))
    twin = merged(lambda model: None)
    assert "model.layers.0.self_attn.q_proj.weight" in stored_names(model)
    assert_equal(weights(model), weights(twin))
    assert error(model(**text()).logits, twin(**text()).logits) < 0.03
    handles[0].remove()
    assert stored_names(model) == []
    assert_same_values(model, twin)


def test_what_other_libraries_have_quantised_is_left_alone():
    model = nn.Sequential(bitsandbytes.nn.Linear4bit(128, 128), nn.Linear(128, 128))
    quantize_(model.to("cpu")[1], Int8WeightOnlyConfig())
    model.append(nn.Linear(128, 128))
    freezable.compress_frozen(freezable.freeze(model))
    assert stored_names(model) == ["2.weight"]
