"""peft saves adapters alone, so the base weights that we release get a warning."""

import copy
import warnings

import pytest
import torch

import freezable
from freezable import FreezableWarning, unfreeze
from freezable._state._transaction import transaction

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

NORM = "base_model.model.model.norm.weight"


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 16}
    config = transformers.LlamaConfig(num_hidden_layers=1, attention_bias=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def lora(model=None, **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], **options)
    return peft.get_peft_model(model or llama(), config)


def train(model, folder, *callbacks, steps=2, resume=None):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        save_steps=1,
        learning_rate=0.1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"input_ids": [1, 15, 3], "labels": [1, 15, 3]}]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=list(callbacks))
    trainer.train(resume_from_checkpoint=resume)
    return model


RELEASES = {
    "unfreeze": lambda m: unfreeze(m, NORM, partial=False),
    "on a part": lambda m: unfreeze(m.base_model.model.model.norm, partial=False),
    "entries": lambda m: unfreeze(m, NORM + "[:2]", partial=False),
    "train_only": lambda m: freezable.train_only(m, NORM, partial=False),
    "frozen again": lambda m: freezable.freeze(unfreeze(m, NORM, partial=False), NORM),
}


@pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
@pytest.mark.parametrize("safe", [True, False])
def test_the_first_save_warns(tmp_path, release, safe):
    release(model := lora())
    with pytest.warns(FreezableWarning, match=f"but not '{NORM}', which") as caught:
        model.save_pretrained(save_directory=tmp_path, safe_serialization=safe)
    assert caught[0].filename == __file__
    model.save_pretrained(tmp_path)


@pytest.mark.parametrize("active", ["default", "biases"])
def test_only_the_file_of_the_active_adapter_counts(tmp_path, active):
    model = lora()
    model.add_adapter("biases", peft.LoraConfig(r=2, target_modules=["q_proj"], bias="all"))
    model.set_adapter(active)
    unfreeze(freezable.freeze(model, "*.k_proj.bias"), "*.k_proj.bias", partial=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.save_pretrained(tmp_path)
    assert any("k_proj.bias', which" in str(w.message) for w in caught) == (active == "default")


def test_a_copy_and_a_model_with_add_adapter(tmp_path):
    (added := llama()).add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    for model in (copy.deepcopy(lora()), added):
        unfreeze(model, "*.norm", partial=False)
        with pytest.warns(FreezableWarning, match=r"but not '[\w.]*model.norm.weight', which"):
            model.save_pretrained(tmp_path)


def test_under_trainer_with_and_without_a_callback(tmp_path):
    from freezable.transformers import FreezeCallback

    with pytest.warns(FreezableWarning, match=f"but not '{NORM}'"):
        train(unfreeze(lora(), NORM, partial=False), tmp_path)
    stages = FreezeCallback({0: "*.lora_B", 1: NORM}, unit="step", partial=False)
    with pytest.warns(FreezableWarning, match=f"but not '{NORM}'"):
        train(lora(), tmp_path, stages)


def test_what_peft_saves_gets_no_warning(tmp_path):
    """Warnings are errors here."""
    model = lora(bias="all", modules_to_save=["lm_head"])
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["k_proj"]))
    unfreeze(freezable.freeze(model), "*.lora_A", "*.bias", "*.modules_to_save", partial=False)
    unfreeze(model, model.get_input_embeddings(), partial=False)
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    with pytest.warns(FreezableWarning, match=r"but not '[\w.]*embed_tokens.weight', which"):
        model.save_pretrained(tmp_path)


def test_a_release_that_is_rolled_back_is_forgotten(tmp_path):
    @transaction
    def fail(model):
        unfreeze(model, NORM, partial=False)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail(model := lora())
    assert "save_pretrained" not in vars(model)
    unfreeze(model, "*.lm_head", partial=False)
    with pytest.warns(FreezableWarning, match="but not 'base_model.model.lm_head.weight', which"):
        model.save_pretrained(tmp_path)


def test_other_releases_leave_no_trace(tmp_path):
    model = lora(unfreeze(freezable.freeze(llama())))  # peft switches these off again
    unfreeze(freezable.freeze(model))  # only the adapters come back
    unfreeze(lora(), partial=False)
    assert "save_pretrained" not in vars(model)
    model.save_pretrained(tmp_path)


@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["norm"]}, {"trainable_token_indices": [15]}]
)
def test_the_remedies_in_the_config_resume(tmp_path, options):
    def build():
        return unfreeze(freezable.freeze(lora(**options)))

    whole = train(build(), tmp_path)
    resumed = train(build(), tmp_path / "resumed", resume=tmp_path / "checkpoint-1")
    assert freezable.fingerprint(resumed) == freezable.fingerprint(whole)


def test_compact_changes_keep_what_peft_leaves_out(tmp_path):
    model = unfreeze(lora(), NORM, partial=False)
    base = freezable.fingerprint(model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FreezableWarning)
        train(model, tmp_path)
    only_adapters = peft.PeftModel.from_pretrained(llama(), tmp_path / "checkpoint-2")
    assert freezable.fingerprint(only_adapters)[NORM] != freezable.fingerprint(model)[NORM]
    freezable.load_weights(
        restored := lora(), freezable.changed_state_dict(model, base, compact=True)
    )
    assert freezable.fingerprint(restored) == freezable.fingerprint(model)


def test_a_schedule_warns_only_of_the_stages_that_have_begun(tmp_path):
    schedule = freezable.FreezeSchedule(["*.lora_B", NORM].__getitem__, partial=False)
    schedule.apply(model := lora(), 0)
    model.save_pretrained(tmp_path)
    schedule.apply(resumed := lora(), 1)
    with pytest.warns(FreezableWarning, match=f"but not '{NORM}', which"):
        resumed.save_pretrained(tmp_path)


def test_the_original_of_a_module_to_save_counts_only_if_it_is_in_use(tmp_path):
    model = unfreeze(lora(modules_to_save=["lm_head"]), "*.lm_head", partial=False)
    model.save_pretrained(tmp_path)
    model.get_input_embeddings().weight = model.lm_head.original_module.weight
    unfreeze(freezable.freeze(model))
    with pytest.warns(FreezableWarning, match=r"but not '[\w.]*embed_tokens.weight', which"):
        model.save_pretrained(tmp_path)


def test_a_fingerprint_from_before_the_adapters_warns():
    base = freezable.fingerprint(model := llama())
    with pytest.warns(FreezableWarning, match="none of the model's names.*after get_peft_model"):
        freezable.changed_state_dict(lora(model), base)
