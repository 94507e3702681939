"""peft writes flags when it builds, loads and switches adapters. No freeze may suffer from that."""

import copy
import pickle

import peft
import pytest
import transformers
from support.architectures import TEXT
from support.models import trainable

from freezable import as_frozen, freeze, unfreeze

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:::transformers")


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT))


def lora(**options):
    return peft.LoraConfig(target_modules=["q_proj"], **options)


def first_layer(model):
    return model.get_base_model().model.layers[0]


@pytest.mark.parametrize(
    "call",
    [
        lambda m: freeze(m, "*.layers.0"),
        lambda m: freeze(m.get_base_model(), "*.layers.0", eval=False),
        lambda m: freeze(first_layer(m)),
    ],
)
@pytest.mark.parametrize("is_trainable", [False, True])
def test_loading_another_adapter_leaves_the_active_one_trainable(call, is_trainable, tmp_path):
    model = peft.get_peft_model(llama(), lora())
    model.save_pretrained(tmp_path)
    twin = copy.deepcopy(model)
    call(model)
    for one in (model, twin):
        one.load_adapter(tmp_path, "reference", is_trainable=is_trainable)
    assert not any("layers.0" in name and "default" in name for name in trainable(model))
    unfreeze(model, first_layer(model))
    assert trainable(model) == trainable(twin)


@pytest.mark.parametrize(
    "config",
    [
        lora,
        lambda: lora(bias="all", modules_to_save=["lm_head"]),
        lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        lambda: peft.AdaptionPromptConfig(task_type="CAUSAL_LM", adapter_len=2, adapter_layers=1),
    ],
)
@pytest.mark.parametrize("eval", [True, False])
def test_what_peft_switches_off_under_a_freeze_stays_off(config, eval):
    base, expected = llama(), trainable(peft.get_peft_model(llama(), config()))
    model = peft.get_peft_model(freeze(base, "model.layers.0", eval=eval), config())
    unfreeze(base)
    assert trainable(model.train()) == expected
    assert b"freezable." not in pickle.dumps(model)


def test_what_add_adapter_switches_off_in_a_block_stays_off():
    base, twin = llama(), llama()
    with as_frozen(base, "model.layers.0"):
        base.add_adapter(lora())
    twin.add_adapter(lora())
    assert trainable(base) == trainable(twin)


def disable_for_a_while(model):
    with model.disable_adapter():
        pass


@pytest.mark.parametrize("switch", [lambda m: m.set_adapter("default"), disable_for_a_while])
@pytest.mark.parametrize("path", ["lora_A", "lora_B.default"])
def test_a_freeze_of_a_part_of_an_adapter_holds(path, switch):
    model = peft.get_peft_model(llama(), lora())
    part, before = first_layer(model).self_attn.q_proj.get_submodule(path), trainable(model)
    freeze(part)
    switch(model)
    assert len(before - trainable(model.train())) == 1
    assert not trainable(part)
    assert not part.training
    unfreeze(part)
    assert trainable(model) == before


def test_set_requires_grad_counts_for_after_the_freeze():
    model = freeze(peft.get_peft_model(llama(), lora(inference_mode=True)))
    model.set_requires_grad("default")
    assert not trainable(model)
    assert len(trainable(unfreeze(model))) == 4
