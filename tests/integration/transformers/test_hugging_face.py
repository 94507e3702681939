import copy

import accelerate
import peft
import pytest
import safetensors.torch
import torch
import transformers
from support.models import Net, assert_equal, backward, observe, refused, trainable, weights
from torch import nn

import freezable

pytestmark = pytest.mark.filterwarnings("ignore:::transformers", "ignore:.*pin_memory")


def config():
    ids = {"bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2Config(
        vocab_size=32, n_positions=8, n_embd=8, n_layer=2, n_head=2, **ids
    )


class FreezableFirst(freezable.FreezableModule, transformers.GPT2LMHeadModel):
    def __init__(self, config):
        super().__init__(config)
        self.freeze(self.transformer.wte, "transformer.h.0")


class FreezableLast(transformers.GPT2LMHeadModel, freezable.FreezableModule):
    def __init__(self, config):
        super().__init__(config)
        self.freeze(self.transformer.wte, "transformer.h.0", eval=False)


class NotFreezable(transformers.GPT2LMHeadModel):
    def __init__(self, config):
        super().__init__(config)
        freezable.freeze(self.transformer.wte, eval=False)
        freezable.freeze(self, "transformer.h.0")


@pytest.mark.parametrize("cls", [FreezableFirst, FreezableLast, NotFreezable])
def test_a_freeze_in_init_holds_after_from_pretrained(cls, tmp_path):
    original = cls(config())
    original.save_pretrained(tmp_path)
    model = cls.from_pretrained(tmp_path)
    assert trainable(model) == trainable(original)
    assert observe(model.train()) == observe(original.train())
    assert_equal(weights(model), weights(original))
    freezable.unfreeze(model, model.transformer.wte, "transformer.h.0")
    assert freezable.num_frozen(model) == 0


def test_the_trainer_with_a_frozen_block_and_a_mid_run_unfreeze(tmp_path):
    model, seen = FreezableFirst(config()), []
    block, before = model.transformer.h[0], weights(model)

    class Unfreeze(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            moved = not torch.equal(block.ln_1.bias, before["transformer.h.0.ln_1.bias"])
            seen.append((moved, block.mlp.dropout.training))
            if state.global_step == 2:
                model.unfreeze("transformer.h.0")

    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (8, 6))]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=4, eval_strategy="steps", eval_steps=1, use_cpu=True, disable_tqdm=True
    )
    transformers.Trainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data,
        optimizers=(torch.optim.AdamW(freezable.param_groups(model)), None),
        callbacks=[Unfreeze()],
    ).train()
    assert seen == [(False, False)] * 2 + [(True, True)] * 2
    assert_equal(model.lm_head.weight, before["lm_head.weight"])

    restored = FreezableFirst(config())
    freezable.load_weights(restored, tmp_path / "checkpoint-4")
    assert_equal(weights(restored), weights(model))


def test_a_lora_model_comes_back_with_exactly_its_flags():
    lora = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.1)
    model = peft.get_peft_model(transformers.GPT2LMHeadModel(config()), lora)
    before = observe(model)
    with freezable.as_frozen(model):
        assert not model(torch.tensor([[1, 2]])).logits.requires_grad
    assert observe(model) == before
    assert freezable.num_trainable(model) == model.get_nb_trainable_parameters()[0] > 0


def test_building_with_empty_weights():
    with accelerate.init_empty_weights():
        model = Net().freeze("encoder")
        model.head.fc.weight = model.encoder.fc.weight  # accelerate rebuilds it from its attributes
    assert model.head.fc.weight.is_meta


SAVERS = {
    "safetensors": lambda m, path: safetensors.torch.save_model(m, str(path / "model.safetensors")),
    "accelerate": lambda m, path: accelerate.Accelerator(cpu=True).save_model(m, path),
    "save_pretrained": lambda m, path: m.save_pretrained(path),
    "sharded": lambda m, path: m.save_pretrained(path, max_shard_size="2KB"),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_a_flattened_model_saves_whole_and_loads_back(save, tmp_path):
    model, sizes = transformers.GPT2LMHeadModel(config()), []
    for name in ("plain", "flat"):
        (tmp_path / name).mkdir()
        save(model, tmp_path / name)
        sizes.append({file.name: file.stat().st_size for file in (tmp_path / name).iterdir()})
        freezable.flatten_params(model)
    assert sizes[0] == sizes[1]
    restored = transformers.GPT2LMHeadModel(config())
    freezable.load_weights(restored, tmp_path / "flat")
    assert_equal(weights(restored), weights(model))


def test_accelerate_trains_a_flat_parameter(model):
    twin, accelerator = copy.deepcopy(model), accelerate.Accelerator(cpu=True)
    prepared = accelerator.prepare(model, torch.optim.Adam([model.flatten_params(align=64)]))
    for module, optimizer in (prepared, (twin, torch.optim.Adam(twin.parameters()))):
        torch.manual_seed(1)
        for stage in ("*", "head"):
            optimizer.zero_grad()
            backward(module.train_only(stage))
            optimizer.step()
    assert_equal(weights(model), weights(twin))


def test_safetensors_under_any_name_and_truncated(model, tmp_path):
    source, path = Net(), tmp_path / "poids été.bin"
    safetensors.torch.save_file(source.state_dict(), path)
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-9])
    with refused(model, "cut'. It must be a whole safetensors file"):
        freezable.load_weights(model, tmp_path / "cut")
    freezable.load_weights(model, path)
    assert_equal(weights(model), weights(source))


@pytest.mark.download
def test_distilgpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    assert freezable.num_trainable(model) == 81_912_576
    freezable.train_only(model, "transformer.h.[45]", nn.LayerNorm)
    assert freezable.num_trainable(model) == 14_189_568


@pytest.mark.download
def test_a_linear_probe_on_resnet_50():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    before = weights(freezable.train_only(model, "classifier"))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model.train()(torch.randn(2, 3, 64, 64), labels=torch.tensor([1, 2])).loss.backward()
        optimizer.step()
    moved = {name for name, t in weights(model).items() if not torch.equal(t, before[name])}
    assert moved == {"classifier.1.weight", "classifier.1.bias"}


@pytest.mark.parametrize("eval", [True, False])
def test_frozen_layers_are_recomputed_under_gradient_checkpointing(eval):
    model, calls = transformers.GPT2LMHeadModel(config()), []
    model.gradient_checkpointing_enable()
    model.transformer.h[0].ln_1.register_forward_hook(lambda *_: calls.append(None))
    freezable.freeze(model, "transformer.h.0", eval=eval)
    model(torch.tensor([[1, 2]]), use_cache=False).logits.sum().backward()
    assert len(calls) == 2
