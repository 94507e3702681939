"""`omit=` and peft's base weights under TRL's trainers. `.ci/libraries` runs this file."""

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from support.models import assert_equal, weights
from support.staged_runs import llama

import freezable
from freezable.transformers import FreezeCallback

pytestmark = pytest.mark.filterwarnings("ignore", "error::freezable.FreezableWarning")
STAGES = {0: "*.norm", 3: "*.norm, *.layers[-1].mlp"}
TEXTS = [" ".join(str((i * j) % 29 + 3) for j in range(1, 7)) for i in range(1, 9)]


def trainer_for(model, folder, *, stages=STAGES, upcast=False, peft_config=None, dpo=False, **more):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(32)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", bos_token="1", eos_token="2"
    )
    pairs = {"prompt": TEXTS, "chosen": [" 4 5"] * 8, "rejected": [" 6 7"] * 8}
    data = datasets.Dataset.from_dict(pairs if dpo else {"text": TEXTS})
    arguments = (trl.DPOConfig if dpo else trl.SFTConfig)(
        str(folder),
        max_steps=6,
        save_steps=2,
        learning_rate=0.02,
        per_device_train_batch_size=2,
        bf16=upcast,
        use_cpu=True,
        report_to=[],
        **more,
    )
    callback = FreezeCallback(stages, unit="step", omit="*", upcast=upcast, partial=not peft_config)
    return (trl.DPOTrainer if dpo else trl.SFTTrainer)(
        model,
        args=arguments,
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer,
        callbacks=[callback],
        peft_config=peft_config,
        **({"ref_model": llama()} if dpo else {}),
    )


def stored(file):
    return sum(v.numel() for k, v in torch.load(file).items() if "." in k and torch.is_tensor(v))


TURNS = freezable.Rotation("model.layers", every=2)


@pytest.mark.parametrize(
    "options", [{}, {"upcast": True}, {"upcast": True, "stages": TURNS}, {"dpo": True}]
)
def test_it_resumes_bit_for_bit(tmp_path, options):
    def build():
        return llama().bfloat16() if "upcast" in options else llama()

    (whole := trainer_for(build(), tmp_path, **options)).train()
    assert stored(tmp_path / "checkpoint-2/pytorch_model.bin") < whole.model.num_parameters() / 4
    for step in (2, 4):
        resumed = trainer_for(build(), tmp_path / "resumed", **options)
        resumed.train(str(tmp_path / f"checkpoint-{step}"))
        assert_equal(weights(resumed.model), weights(whole.model))
    whole.save_model(str(tmp_path / "final"))
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final", dtype="float32")
    assert_equal(weights(saved), weights(whole.model.float()))


def test_the_best_model_and_another_base(tmp_path):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
    trainer = trainer_for(model := llama(), tmp_path, greater_is_better=True, **best)
    trainer.train()
    assert not trainer.state.best_model_checkpoint.endswith("-6")
    freezable.load_weights(loaded := llama(), trainer.state.best_model_checkpoint)
    assert_equal(weights(loaded), weights(model))
    (other := llama()).lm_head.weight.data += 1
    trainer_for(other, tmp_path).train(True)  # the run's shared file has the omitted weights
    assert torch.equal(other.lm_head.weight, model.lm_head.weight)


def test_base_weights_beside_the_adapters_that_trl_adds(tmp_path):
    def train(folder, checkpoint=None):
        options = {"stages": {0: "*.lora_B", 1: "*.lora_B, *.norm"}}
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
        trainer = trainer_for(llama(), folder, peft_config=config, **options)
        trainer.train(checkpoint)
        return trainer.model

    whole = train(tmp_path)
    assert not torch.equal(whole.base_model.model.model.norm.weight, llama().model.norm.weight)
    assert_equal(
        weights(train(tmp_path / "resumed", str(tmp_path / "checkpoint-4"))), weights(whole)
    )
