"""peft saves adapters alone. Our callback saves base weights too, and elsewhere we warn."""

import copy

import pytest
import torch
from support.models import assert_equal, refused, weights

import freezable
from freezable import FreezableError, FreezableWarning, unfreeze

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
from freezable.transformers import FreezeCallback  # noqa: E402

# transformers 4 warns of these on a CPU, and of checkpoints that follow each other quickly.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.cpu.amp.autocast", "ignore:mtime may not be")
NORM = "base_model.model.model.norm.weight"


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 16}
    config = transformers.LlamaConfig(num_hidden_layers=1, attention_bias=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def lora(model=None, **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], **options)
    return peft.get_peft_model(model or llama(), config)


def trainer_for(model, folder, *callbacks, **options):
    options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, **options}
    arguments = transformers.TrainingArguments(
        folder, max_steps=3, save_steps=1, learning_rate=0.1, **options
    )
    data = [{"input_ids": [1, 15, 3], "labels": [1, 15, 3]}]
    given = {"train_dataset": data, "eval_dataset": data}
    return transformers.Trainer(model, arguments, callbacks=list(callbacks), **given)


def warns_of(name):
    return pytest.warns(FreezableWarning, match=f"releases '{name}', which belong to no adapter")


RELEASES = {
    "unfreeze": lambda m: unfreeze(m, NORM, partial=False),
    "entries": lambda m: unfreeze(m, NORM + "[:2]", partial=False),
    "train_only": lambda m: freezable.train_only(m, NORM, partial=False),
    "a schedule": lambda m: freezable.FreezeSchedule({0: NORM}, partial=False).apply(m, 0),
}


@pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
def test_the_first_release_of_a_base_weight_warns(release):
    with warns_of(NORM) as caught:
        release(model := lora())
    assert [warning.filename for warning in caught] == [__file__]
    release(freezable.freeze(model))


def test_a_copy_and_a_model_with_add_adapter():
    (added := llama()).add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    for model in (copy.deepcopy(lora()), added):
        with warns_of(r"[\w.]*model.norm.weight"):
            unfreeze(model, "*.norm", partial=False)


def test_what_peft_saves_gets_no_warning():
    """Warnings are errors here."""
    model = lora(unfreeze(freezable.freeze(llama())), bias="all", modules_to_save=["lm_head"])
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["k_proj"]))
    unfreeze(freezable.freeze(model))
    unfreeze(freezable.freeze(model), "*.lora_A", "*.bias", "*.lm_head", partial=False)
    with warns_of(r"[\w.]*embed_tokens.weight"):
        unfreeze(model, model.get_input_embeddings(), partial=False)


def test_the_original_of_a_module_to_save_counts_if_it_is_in_use():
    model = lora(modules_to_save=["lm_head"])
    model.get_input_embeddings().weight = model.lm_head.original_module.weight
    with warns_of(r"[\w.]*embed_tokens.weight"):
        unfreeze(model, "*.lm_head", "*.embed_tokens", partial=False)


@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["norm"]}, {"trainable_token_indices": [15]}]
)
def test_the_remedies_in_the_config_resume(tmp_path, options):
    whole, resumed = (unfreeze(freezable.freeze(lora(**options))) for _ in range(2))
    trainer_for(whole, tmp_path).train()
    trainer_for(resumed, tmp_path / "resumed").train(str(tmp_path / "checkpoint-1"))
    assert_equal(weights(resumed), weights(whole))


def stages(later=NORM, **options):
    return FreezeCallback(
        {0: "*.lora_B", 1: ["*.lora_B", later]}, unit="step", partial=False, **options
    )


def stored(folder):
    return {key for key in torch.load(folder / "freezable_changes.pt") if "lora" not in key}


def named():
    config = peft.LoraConfig(r=2, target_modules=["q_proj"])
    return peft.get_peft_model(llama(), config, adapter_name="mine")


TABLE = "base_model.model.model.embed_tokens.weight"
RUNS = {
    "a norm": (lora, NORM, {}, NORM),
    "rows": (lora, f"{TABLE}[14:]", {}, f"{TABLE}:rows"),
    "an upcast": (lambda: lora(llama().bfloat16()), NORM, {"upcast": True}, NORM),
    "another name": (named, NORM, {"omit": "*"}, NORM),
}


@pytest.mark.parametrize(("build", "later", "options", "key"), RUNS.values(), ids=RUNS)
def test_the_callback_saves_and_resumes_base_weights(tmp_path, build, later, options, key):
    def train(folder, checkpoint=None):
        trainer = trainer_for(build(), folder, stages(later, **options), bf16="upcast" in options)
        trainer.train(checkpoint)
        return trainer

    whole = train(tmp_path)
    assert stored(tmp_path / "checkpoint-2") == {"freezable:read_with_load_weights", key}
    resumed = train(tmp_path / "resumed", str(tmp_path / "checkpoint-2"))
    assert_equal(weights(resumed.model), weights(whole.model))
    resumed.save_model(tmp_path / "final")
    freezable.upcast_trainable(loaded := build())
    freezable.load_weights(loaded, tmp_path / "final")
    assert_equal(weights(loaded), weights(whole.model))


def test_who_reads_the_folder(tmp_path):
    trainer_for(model := lora(), tmp_path, stages()).train()
    loaded = peft.PeftModel.from_pretrained(llama(), folder := tmp_path / "checkpoint-3")
    assert not torch.equal(loaded.get_parameter(NORM), model.get_parameter(NORM))
    freezable.load_weights(loaded, folder)
    assert_equal(weights(loaded), weights(model))
    (other := lora()).get_input_embeddings().weight.data += 1
    freezable.load_weights(other, folder)
    assert_equal(weights(other), weights(model))

    # A run that trains only adapters keeps the base weights that it has resumed.
    only_adapters = stages("*.lora_A")
    trainer = trainer_for(again := lora(), tmp_path / "again", only_adapters, save_only_model=True)
    for name in ("optimizer.pt", "scheduler.pt"):
        (tmp_path / "checkpoint-2" / name).unlink()
    trainer.train(str(tmp_path / "checkpoint-2"))
    freezable.load_weights(loaded := lora(), tmp_path / "again/checkpoint-3")
    assert_equal(weights(loaded), weights(again))
    # One that has none saves as peft does, even over an earlier run.
    trainer_for(lora(), tmp_path, only_adapters).train()
    assert not list(tmp_path.glob("*/freezable_changes.pt"))


def test_a_resume_that_lacks_the_shared_file_leaves_the_adapters_too(tmp_path):
    trainer_for(lora(), tmp_path, stages()).train()
    (shared,) = tmp_path.glob("*.shared")
    shared.unlink()
    (other := lora()).get_input_embeddings().weight.data += 1
    trainer = trainer_for(other, tmp_path, stages())
    with refused(other, f"other values in '{TABLE}'.*{shared.name}"):
        trainer.train(True)


def test_layers_with_adapters_are_found_in_the_pretrained_files(tmp_path):
    def build():
        base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
        return lora(base, modules_to_save=["lm_head"])

    llama().save_pretrained(tmp_path / "base")
    trainer_for(model := build(), tmp_path / "run", stages()).train()
    assert not list(tmp_path.rglob("*.shared"))
    for param in (loaded := build()).parameters():
        param.data += 1
    freezable.load_weights(loaded, tmp_path / "run/checkpoint-3")
    assert_equal(weights(loaded), weights(model))


def test_changes_in_the_first_format_resume(tmp_path):
    """They leave out a resized embedding, and count on peft to have saved it."""

    def build(seed):
        base = llama()
        torch.manual_seed(seed)
        base.resize_token_embeddings(17, mean_resizing=False)
        return lora(base)

    before = freezable.fingerprint(model := build(1))
    model.get_parameter(NORM).data += 1
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    changes = freezable.changed_state_dict(model, before, compact=True)
    torch.save(changes, tmp_path / "freezable_changes.pt")
    trainer_for(resumed := build(2), tmp_path, stages())
    resumed.load_adapter(tmp_path, "default")
    assert_equal(weights(resumed), weights(model))


@pytest.mark.parametrize("omit", [(), "*"])
def test_quantised_weights_are_copied_only_under_omit(tmp_path, omit):
    quantization = pytest.importorskip("torchao.quantization")
    model = lora()
    quantization.quantize_(model.model.model.layers[0].mlp, quantization.Int8WeightOnlyConfig())
    trainer_for(model, tmp_path, stages(omit=omit)).save_model()
    (shared,) = tmp_path.glob("*.shared")
    kinds = {type(value) for value in torch.load(shared).values()}
    assert (type(model.model.model.layers[0].mlp.up_proj.weight) in kinds) == bool(omit)


@pytest.mark.parametrize("bias", ["lora_only", "all"])
def test_every_bias_that_trains_is_saved(tmp_path, bias):
    def train(folder, checkpoint=None):
        trainer_for(model := lora(bias=bias), folder, stages("*.bias")).train(checkpoint)
        return model

    whole, name = train(tmp_path), "base_model.model.model.layers.0.self_attn.o_proj.bias"
    assert whole.get_parameter(name).any()
    assert_equal(weights(train(tmp_path / "next", str(tmp_path / "checkpoint-2"))), weights(whole))


def test_releasing_a_bias_outside_the_adapted_layers_warns():
    unfreeze(model := lora(bias="lora_only"), "*.q_proj.*.bias", partial=False)
    with warns_of(r"[\w.]*o_proj.bias"):
        unfreeze(model, "*.o_proj.bias", partial=False)


def test_the_best_model_comes_back_from_before_a_stage(tmp_path):
    class First(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, model, metrics, **kwargs):
            metrics["eval_loss"] = state.global_step
            seen.append(weights(model))

    seen, best = [], {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1}
    trainer_for(model := lora(), tmp_path, stages(), First(), **best).train()
    assert not torch.equal(seen[0][NORM], seen[-1][NORM])
    assert_equal(weights(model), seen[0])


def test_a_release_during_the_run_is_saved_too(tmp_path):
    class Release(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            unfreeze(model, NORM, partial=False)

    trainer = trainer_for(model := lora(), tmp_path, stages("*.lora_B"), Release())
    trainer.optimizer = torch.optim.AdamW(model.parameters())
    trainer.train()
    assert NORM in stored(tmp_path / "checkpoint-3")


def test_a_callback_that_comes_too_late_to_resume_refuses(tmp_path):
    def train(checkpoint=None):
        trainer = trainer_for(model := lora(), tmp_path)
        trainer.optimizer = torch.optim.AdamW(model.parameters())
        trainer.add_callback(stages())
        trainer.train(checkpoint)

    train()
    assert NORM in stored(tmp_path / "checkpoint-2")
    with pytest.raises(FreezableError, match="without add_callback or model_init"):
        train(str(tmp_path / "checkpoint-2"))


def test_a_fingerprint_from_before_the_adapters_warns():
    base = freezable.fingerprint(model := llama())
    with pytest.warns(FreezableWarning, match="none of the model's names.*after adding adapters"):
        freezable.changed_state_dict(lora(model), base)
