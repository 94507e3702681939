"""What is saved while weights are upcast, and adapters in float8."""

import peft
import pytest
import torch
import transformers
from support.architectures import BUILDERS
from support.models import assert_equal, weights
from support.staged_runs import llama

import freezable

pytestmark = pytest.mark.filterwarnings("ignore:::transformers")


@pytest.mark.parametrize("name", ["llama", "llava"])
def test_a_bare_from_pretrained_is_exact_and_half_precision_comes_back(name, tmp_path):
    model, _ = BUILDERS[name]()
    model.bfloat16().save_pretrained(tmp_path)
    dtype, last = model.config.dtype, [p for p in model.parameters() if p.dim() > 1][-2]
    with freezable.upcast_trainable(freezable.train_only(model, last)):
        last.data += 1e-5
        model.save_pretrained(tmp_path)
        expected = {key: value.float() for key, value in weights(model).items()}
        assert_equal(weights(type(model).from_pretrained(tmp_path)), expected)
        assert model.config.dtype == dtype
    model.save_pretrained(tmp_path)
    assert '"float32"' not in (tmp_path / "config.json").read_text()
    assert not {"save_pretrained", "parameters"} & vars(model).keys()


def test_trainer_saves_exactly(tmp_path):
    model = llama().bfloat16()
    data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]
    args = transformers.TrainingArguments(
        tmp_path, max_steps=2, learning_rate=1e-5, bf16=True, use_cpu=True, report_to=[]
    )
    freezable.upcast_trainable(freezable.train_only(model, "model.layers[-1]"))
    transformers.Trainer(model, args, train_dataset=data).train()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    assert_equal(weights(loaded), weights(model.float()))


def test_adapters_that_were_made_in_float8_train():
    base = llama().bfloat16()
    for layer in base.model.layers:
        layer.self_attn.q_proj.to(torch.float8_e4m3fn)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    attention = base.model.layers[0].self_attn.q_proj.to(torch.float8_e4m3fn)
    freezable.upcast_trainable(model)
    with torch.autocast("cpu", torch.bfloat16):
        model(ids := torch.tensor([[1, 2, 3]]), labels=ids).loss.backward()
    torch.optim.AdamW(model.parameters()).step()
    assert attention.lora_B.default.weight.any()
    assert attention.base_layer.weight.dtype == torch.float8_e4m3fn
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
