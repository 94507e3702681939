"""Weights as transformers, Accelerate, safetensors and Lightning keep them."""

import accelerate
import lightning
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from support.models import Net, assert_equal, container, refused, weights
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig

from freezable import FreezableError, changed_state_dict, fingerprint, load_weights

SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}

needs_version_5 = pytest.mark.skipif(
    tf.__version__.startswith("4."), reason="transformers 4 has no rules for converting files"
)


def vit(kind=tf.ViTForImageClassification, **options):
    return kind(tf.ViTConfig(image_size=8, patch_size=4, **SMALL, **options))


def mixtral():
    """Its experts are saved one by one, and held in one tensor. Eleven, so that 10 follows 9."""
    options = {"vocab_size": 8, "num_key_value_heads": 2, "num_local_experts": 11}
    return tf.MixtralForCausalLM(tf.MixtralConfig(tie_word_embeddings=True, **SMALL, **options))


def marian():
    """It saves no table of positions."""
    sizes = {
        f"{part}_{name}": 1 for part in ("encoder", "decoder") for name in ("layers", "ffn_dim")
    }
    tokens = {"vocab_size": 8, "pad_token_id": 1, "decoder_start_token_id": 1}
    return tf.MarianMTModel(tf.MarianConfig(d_model=16, **sizes, **tokens))


@pytest.mark.parametrize("build", [vit, mixtral, marian])
@pytest.mark.parametrize("options", [{}, {"max_shard_size": 999}, {"save_original_format": False}])
def test_a_model_and_its_own_folder(build, options, tmp_path):
    model, source = build(), build()
    source.save_pretrained(tmp_path, **options)
    load_weights(model, tmp_path)
    assert_equal(weights(model), weights(source))
    for each in (model, type(model).from_pretrained(tmp_path)):
        assert changed_state_dict(each, tmp_path) == {}
    name, param = list(model.named_parameters())[-3]
    nn.init.constant_(param, 7)
    assert list(changed_state_dict(model, tmp_path)) == [name]


def test_a_table_that_is_never_saved_counts_once_it_has_trained(tmp_path):
    model = marian()
    model.save_pretrained(tmp_path)
    model.model.encoder.embed_positions.weight.data += 1
    assert list(changed_state_dict(model, tmp_path)) == ["model.encoder.embed_positions.weight"]


@needs_version_5
def test_a_folder_into_a_part_another_head_or_as_a_dict(tmp_path):
    source = vit()
    source.save_pretrained(tmp_path)
    outer, wider, bare, plain = container(net=vit()), vit(num_labels=5), vit(tf.ViTModel), vit()
    load_weights(nn.DataParallel(outer), tmp_path, rename={"": "net"})
    report = load_weights(wider, tmp_path, allow_mismatched="classifier")
    assert report.mismatched_keys == ["classifier.weight", "classifier.bias"]
    load_weights(bare, tmp_path, exclude="pooler")
    load_weights(plain, load_file(tmp_path / "model.safetensors"))
    for loaded in (outer.net.vit, wider.vit, bare, plain.vit):
        assert_equal(weights(loaded.layers), weights(source.vit.layers))


@needs_version_5
def test_a_folder_that_was_loaded_with_a_key_mapping(tmp_path):
    source = vit()
    source.save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    renamed = {name.replace("classifier", "top"): t.clone() for name, t in state.items()}
    save_file(renamed, tmp_path / "model.safetensors")
    model = type(source).from_pretrained(tmp_path, key_mapping={"top": "classifier"})
    assert changed_state_dict(model, tmp_path) == {}


@needs_version_5
def test_tensors_that_cannot_be_converted(tmp_path):
    model = mixtral()
    model.save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    gate = next(name for name in state if name.endswith("moe.gate.weight"))
    with refused(model, "would both load as"):
        load_weights(model, {**state, gate.replace("block_sparse_moe", "mlp"): state[gate]})
    del state[next(name for name in state if name.endswith("experts.3.w1.weight"))]
    with refused(model, "transformers cannot make .*gate_up_proj"):
        load_weights(model, state)


def quantised(config, folder):
    vit().save_pretrained(folder / "floats")
    options = {"quantization_config": config, "device_map": "cpu"}
    model = tf.ViTForImageClassification.from_pretrained(folder / "floats", **options)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_a_folder_of_bitsandbytes(bits, tmp_path):
    model, source = (quantised(tf.BitsAndBytesConfig(**{bits: True}), tmp_path / n) for n in "ab")
    load_weights(model, tmp_path / "b")
    assert_equal(weights(model), weights(source))
    assert changed_state_dict(model, tmp_path / "b") == {}


@needs_version_5
def test_a_folder_of_torchao(tmp_path):
    model = quantised(tf.TorchAoConfig(Int8WeightOnlyConfig()), tmp_path)
    for call in (load_weights, changed_state_dict):
        with pytest.raises(FreezableError, match="torchao's weights in pieces.*from_pretrained"):
            call(model, tmp_path)
    saved = type(model).from_pretrained(tmp_path, device_map="cpu")
    assert changed_state_dict(model, saved) == {}


@pytest.mark.filterwarnings("ignore")  # Lightning's advice
def test_a_lightning_checkpoint_into_its_network(model, tmp_path):
    class Task(lightning.LightningModule):
        def training_step(self, x):
            return self.model(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    task = Task()
    task.model = Net()
    stopping = lightning.pytorch.callbacks.EarlyStopping("loss", strict=False)  # saves a tensor
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=1, default_root_dir=tmp_path, callbacks=stopping, **quiet
    )
    trainer.fit(task, torch.utils.data.DataLoader(torch.randn(6, 4), batch_size=6))
    with refused(model, "pass rename={'model': ''}"):
        load_weights(model, tmp_path / "checkpoints")
    assert load_weights(model, tmp_path / "checkpoints", rename={"model": ""}).key == "state_dict"
    assert_equal(weights(model), weights(task.model))


def test_safetensors_saves_changes(tmp_path):
    def build():
        conv = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        return container(net=Net(tied=True), conv=conv)

    model, restored = build(), build()
    save_file(changed_state_dict(model, fingerprint(restored)), tmp_path / "changes")
    load_weights(restored, tmp_path / "changes", allow_missing="*")
    assert_equal(weights(restored), weights(model))


@pytest.mark.parametrize("options", [{}, {"preload_module_classes": ["Sequential"]}])
@pytest.mark.parametrize("emptied", [False, True])
def test_an_offloaded_model(options, emptied):
    model, source = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    accelerate.cpu_offload(model, torch.device("cpu"), **options)
    if emptied:
        model.to_empty(device="cpu")
    for call in (load_weights, changed_state_dict, lambda model, _: fingerprint(model)):
        with pytest.raises(FreezableError, match="offloaded by Accelerate.*remove_hook_from_mod"):
            call(model, source)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    load_weights(model, source)
    for _ in range(2):
        assert_equal(model(torch.ones(2)), source(torch.ones(2)))
