"""`Trainer` checkpoints that leave out what a file holds."""

import json
import os
import pickle
import shutil
import tempfile
import warnings
import zlib
from pathlib import Path

import pytest
import torch
import transformers
from support.kills import Restarts, reached, run_killed
from support.models import assert_equal, refused, weights
from support.scripts import ROOT
from support.staged_runs import llama, make_trainer
from torch import nn

import freezable
from freezable import FreezableError, Rotation
from freezable.transformers import FreezeCallback

# transformers 4 warns of these on a CPU, and of checkpoints that follow each other quickly.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.cpu.amp.autocast", "ignore:mtime may not be")
scenario = Restarts(__file__)
MANIFEST = "freezable:read_with_load_weights"
STAGES = {0: "lm_head", 3: "lm_head, model.layers[-1].mlp.up_proj"}
HEAD, UP = "lm_head.weight", "model.layers.2.mlp.up_proj.weight"


def trainer_for(
    model, folder, *more, stages=STAGES, omit="*", base=None, upcast=False, **arguments
):
    """It takes six steps, and saves after every second one."""
    callback = FreezeCallback(stages, unit="step", omit=omit, base=base, upcast=upcast)
    arguments = {"save_strategy": "steps", "save_steps": 2, "report_to": [], **arguments}
    return make_trainer(model, folder, callback, *more, arguments={"bf16": upcast, **arguments})


def stored(folder):
    state = torch.load(Path(folder, "pytorch_model.bin"))
    return {
        key: value for key, value in state.items() if key != MANIFEST and type(value) is not str
    }


def shared_files(folder):
    return sorted(folder.glob("*.shared"))


def scrambled(model):
    """As another process would have built it, with another seed."""
    for param in model.parameters():
        param.data += torch.randn_like(param)
    return model


def with_fixed_values():
    """They are no random draw, since those may differ between versions."""
    for i, param in enumerate((model := llama()).parameters()):
        param.data = (torch.arange(param.numel()).view_as(param) * (i + 3) % 17 - 8) / 16
    return model


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    trainer = trainer_for(llama(), folder := tmp_path_factory.mktemp("run"))
    trainer.train()
    return trainer, folder


def test_a_checkpoint_has_what_has_changed_and_the_run_is_the_same(run, tmp_path):
    trainer, folder = run
    assert [set(stored(folder / f"checkpoint-{n}")) for n in (2, 4)] == [{HEAD}, {HEAD, UP}]
    trainer_for(plain := llama(), tmp_path, omit=()).train()
    assert_equal(weights(trainer.model), weights(plain))
    for name in ("checkpoint-2", "checkpoint-6"):
        freezable.load_weights(model := llama(), folder / name)
        whole = transformers.LlamaForCausalLM.from_pretrained(tmp_path / name)
        assert_equal(weights(model), weights(whole))
    trainer_for(llama(), tmp_path).train()  # over the whole checkpoints of that run
    assert not list(tmp_path.glob("*/model.safetensors"))


def test_a_stored_folder_resumes(tmp_path):
    folder = ROOT / "tests" / "fixtures" / "trainer-checkpoint-1"
    report = freezable.load_weights(model := with_fixed_values(), folder)
    assert sorted(report.loaded_keys) == [HEAD, UP]
    assert_equal(model.lm_head.weight.data, stored(folder)[HEAD])
    trainer = trainer_for(
        resumed := with_fixed_values(), tmp_path, learning_rate=0.0, weight_decay=0.0
    )
    trainer.train(str(folder))
    assert trainer.state.global_step == 6
    assert_equal(weights(resumed), weights(model))


def test_a_stored_folder_with_a_base_and_a_shared_file_resumes(tmp_path):
    """The base has the first layer, and all but the last two rows of the embedding."""
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "trainer-output-2", tmp_path / "run")
    expected = {**weights(with_fixed_values()), **stored(folder / "checkpoint-4")}
    assert len(expected.pop("model.embed_tokens.weight:rows")) == 2
    options = {"base": folder / "base.pt", "learning_rate": 0.0, "weight_decay": 0.0}
    trainer_for(resumed := llama(), folder, **options).train(True)
    assert_equal(weights(resumed), expected)
    assert len(shared_files(folder)) == 1


@pytest.mark.parametrize(
    "options", [{}, {"ignore_mismatched_sizes": True}, {"use_safetensors": True}]
)
def test_from_pretrained_raises(run, options):
    with pytest.raises(OSError, match="use freezable.load_weights"):
        transformers.AutoModelForCausalLM.from_pretrained(run[1] / "checkpoint-2", **options)


def test_no_other_reader_gives_a_model_with_missing_weights(run, tmp_path):
    folder = str(run[1] / "checkpoint-2")
    with pytest.raises((AttributeError, TypeError, RuntimeError), match="str"):
        transformers.AutoModelForCausalLM.from_pretrained(
            folder, use_safetensors=False, ignore_mismatched_sizes=True
        )
    for trainer in (make_trainer(llama(), tmp_path), trainer_for(llama(), tmp_path, omit=())):
        with pytest.raises(RuntimeError, match="model.embed_tokens.weight"):
            trainer.train(folder)


def test_other_saves_are_whole(run, tmp_path):
    trainer, folder = run
    trainer.save_model(tmp_path / "saved")
    trainer.model.save_pretrained(folder / "checkpoint-7")
    pickle.loads(pickle.dumps(trainer.model)).save_pretrained(tmp_path / "copy")

    class Export(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            model.save_pretrained(tmp_path / "export" / f"checkpoint-{state.global_step}")

    trainer_for(llama(), tmp_path, Export()).train()
    for path in ("saved", "copy", "export/checkpoint-6", folder / "checkpoint-7"):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / path)
        assert_equal(weights(loaded), weights(trainer.model))


def test_a_missing_shared_file_is_named_and_the_model_stays(run, tmp_path):
    (model := llama()).model.layers[0].mlp.up_proj.weight.data[0, 0] += 1e-6
    trainer = trainer_for(model, tmp_path)
    (shared,), checkpoint = shared_files(run[1]), str(run[1] / "checkpoint-4")
    with refused(model, f"other values in 'model.layers.0.mlp.up_proj.weight'.*{shared.name}"):
        trainer.train(checkpoint)
    trainer_for(model, tmp_path, resume_from_checkpoint=checkpoint).train(checkpoint)
    assert_equal(weights(model), weights(run[0].model))


def test_a_checkpoint_names_files_but_no_path(run):
    state = torch.load(run[1] / "checkpoint-2" / "pytorch_model.bin")
    text = zlib.decompress(bytes(state[MANIFEST].tolist())[1:])
    assert {entry.get("shared") for entry in json.loads(text)} == {
        None,
        shared_files(run[1])[0].name,
    }
    edited = zlib.compress(text.replace(b'"freezable-', b'"../freezable-'))
    state[MANIFEST] = torch.tensor([2, *edited], dtype=torch.uint8)
    with refused(model := llama(), "is not the name of a shared file"):
        freezable.load_weights(model, state)


def test_a_resume_in_the_same_process_after_an_interrupt_in_a_later_stage(run, tmp_path):
    class Interrupt(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 4:
                raise KeyboardInterrupt

    trainer = trainer_for(model := llama(), tmp_path, Interrupt())
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.remove_callback(Interrupt)
    model.zero_grad()
    trainer.train(True)
    assert_equal(weights(model), weights(run[0].model))


@pytest.fixture
def pretrained(tmp_path):
    llama().save_pretrained(tmp_path / "pretrained", max_shard_size=3000)
    return tmp_path / "pretrained"


def from_pretrained(name, tokens=None, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    model.resize_token_embeddings(tokens, mean_resizing=False)
    return model


@pytest.mark.parametrize(("tokens", "dtype"), [(None, "bfloat16"), (33, "float32")])
def test_the_pretrained_files_need_no_copy(pretrained, tmp_path, tokens, dtype):
    """A new pad token starts at random, and differs in the second model."""
    folder, checkpoint = tmp_path / "run", tmp_path / "run" / "checkpoint-4"
    warnings.filterwarnings("ignore", ".*in bfloat16 with no master weights")
    trainer_for(whole := from_pretrained(pretrained, tokens, dtype=dtype), folder).train()
    expected = {HEAD, UP, "model.embed_tokens.weight:rows"} if tokens else {HEAD, UP}
    assert set(stored(checkpoint)) == expected
    resumed = scrambled(from_pretrained(pretrained, tokens, dtype=dtype))
    trainer_for(resumed, folder).train(str(checkpoint))
    assert_equal(weights(resumed), weights(whole))
    assert set(stored(folder / "checkpoint-6")) == expected
    assert not shared_files(folder)


def test_a_layer_that_from_pretrained_initialised_goes_into_the_shared_file(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 32}
    config = transformers.BertConfig(num_hidden_layers=1, **sizes)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path / "bert")  # it has no pooler
    build = transformers.BertForSequenceClassification.from_pretrained
    trainer = trainer_for(
        model := build(tmp_path / "bert"),
        tmp_path / "run",
        stages={0: "classifier"},
        eval_strategy="no",
    )
    trainer.train_dataset = [{"input_ids": [1, 2], "labels": 1}] * 8
    trainer.train()
    (shared,) = shared_files(tmp_path / "run")
    assert sorted(v.shape for v in torch.load(shared).values() if torch.is_tensor(v)) == [
        (8,),
        (8, 8),
    ]
    freezable.load_weights(loaded := build(tmp_path / "bert"), tmp_path / "run/checkpoint-6")
    assert_equal(weights(loaded), weights(model))


def test_a_download_is_found_at_its_commit_after_the_repository_has_moved_on(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, old, new = tmp_path / "models--me--llama", "a" * 40, "b" * 40
    llama().save_pretrained(repository / "snapshots" / old)
    scrambled(llama()).save_pretrained(repository / "snapshots" / new)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(new)
    offline = {"cache_dir": tmp_path, "local_files_only": True}
    trainer_for(
        model := from_pretrained("me/llama", revision=old, **offline), tmp_path / "run"
    ).train()
    assert not shared_files(tmp_path / "run")
    freezable.load_weights(
        loaded := from_pretrained("me/llama", **offline), tmp_path / "run/checkpoint-6"
    )
    assert_equal(weights(loaded), weights(model))


def test_experts_that_are_saved_apart_are_found_in_the_pretrained_files(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 32}
    config = transformers.MixtralConfig(num_hidden_layers=1, num_key_value_heads=2, **sizes)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path / "base")
    model = from_pretrained(tmp_path / "base")
    trainer_for(model, tmp_path / "run", stages={0: "lm_head"}, max_steps=2).train()
    assert not shared_files(tmp_path / "run")
    loaded = scrambled(from_pretrained(tmp_path / "base"))
    freezable.load_weights(loaded, tmp_path / "run/checkpoint-2")
    assert_equal(weights(loaded), weights(model))


@pytest.mark.parametrize("is_named", [False, True])
def test_a_base_that_the_run_deletes_is_not_relied_on(tmp_path, is_named):
    llama().save_pretrained(source := tmp_path / "checkpoint-0")
    model, base = from_pretrained(source), source if is_named else None
    trainer_for(model, tmp_path, base=base, save_total_limit=1).train()
    assert not source.exists()
    freezable.load_weights(loaded := scrambled(llama()), tmp_path / "checkpoint-6")
    assert_equal(weights(loaded), weights(model))


def tied_and_resized():
    torch.manual_seed(0)
    sizes = {"vocab_size": 24, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    model.resize_token_embeddings(32, mean_resizing=False)
    return model


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = llama()

    def forward(self, input_ids, labels):
        return {"loss": self.inner(input_ids, labels=labels).loss}


def half(build):
    return lambda: build().bfloat16()


ROWS = {0: "transformer.wte.weight[24:], lm_head.weight[24:]"}
TURNS = Rotation("model.layers[:].mlp.up_proj", every=2, order="descending")
#: How to build the model, the callback's options, and what the checkpoint of step 4 stores.
RUNS = {
    "stages": (llama, {}, {HEAD, UP}),
    "upcast": (half(llama), {"upcast": True}, {HEAD, UP}),
    "rotation": (half(llama), {"stages": TURNS, "upcast": True}, {UP, UP.replace("2", "1")}),
    "tied": (
        tied_and_resized,
        {"stages": {0: "transformer.wte, lm_head"}},
        {"transformer.wte.weight"},
    ),
    "new rows": (tied_and_resized, {"stages": ROWS}, {"transformer.wte.weight:rows"}),
    "upcast rows": (
        half(tied_and_resized),
        {"stages": ROWS, "upcast": True},
        {"transformer.wte.weight:rows"},
    ),
    "a plain module": (Plain, {"stages": {0: "inner.lm_head"}}, {f"inner.{HEAD}"}),
}


@pytest.mark.parametrize(("build", "options", "keys"), RUNS.values(), ids=RUNS)
def test_it_resumes_bit_for_bit(tmp_path, build, options, keys):
    trainer_for(whole := build(), tmp_path, **options).train()
    names = stored(tmp_path / "checkpoint-4")
    assert {k for k in names if not ("upcast" in options and ".ln_" in k)} == keys  # they go along
    for step in (2, 4):
        checkpoint, resumed = str(tmp_path / f"checkpoint-{step}"), scrambled(build())
        options = {**options, "resume_from_checkpoint": checkpoint}
        trainer_for(resumed, tmp_path / "resumed", **options).train(checkpoint)
        assert_equal(weights(resumed), weights(whole))
        assert_equal(stored(tmp_path / "resumed/checkpoint-6"), stored(tmp_path / "checkpoint-6"))


@pytest.mark.parametrize("name", ["stages", "upcast", "rotation", "new rows"])
def test_the_best_model_comes_back_from_before_a_stage(tmp_path, name):
    build, options, _ = RUNS[name]

    class First(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, model, metrics, **kwargs):
            metrics["eval_loss"] = state.global_step
            seen.append({key: value.float() for key, value in weights(model).items()})

    seen, model = [], build()
    best = {"load_best_model_at_end": True, "eval_steps": 2, "save_total_limit": 1}
    trainer_for(model, tmp_path, First(), **options, **best).train()
    assert_equal(weights(model.float()), seen[0])
    assert any(not torch.equal(seen[0][key], seen[-1][key]) for key in seen[0])
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-2", shared_files(tmp_path)[0].name]
    assert len(stored(tmp_path / "checkpoint-2")) <= 3


def test_loaded_changes_stay_in_every_later_checkpoint(run, tmp_path):
    freezable.load_weights(model := llama(), run[1] / "checkpoint-6")
    trainer_for(model, tmp_path, stages={0: "model.norm"}).train()
    freezable.load_weights(loaded := llama(), tmp_path / "checkpoint-6")
    assert_equal(weights(loaded), weights(model))


def test_refusals(tmp_path):
    def callback():
        return FreezeCallback(STAGES, unit="step", omit="*")

    (added := make_trainer(llama(), tmp_path)).add_callback(callback())
    for trainer in (added, make_trainer(None, tmp_path, callback(), model_init=lambda: llama())):
        with pytest.raises(FreezableError, match="does not with add_callback or model_init"):
            trainer.train()
    # `Trainer` would look for a hub or an engine before it calls any callback.
    for option, cause in {
        "push_to_hub": "push_to_hub",
        "fsdp": "FSDP",
        "deepspeed": "Deep",
    }.items():
        setattr(args := make_trainer(llama(), tmp_path).args, option, True)
        with pytest.raises(FreezableError, match=f"omit= does not work .*{cause}"):
            callback().on_init_end(args, None, None, model=llama())
    (own := Plain()).save_pretrained = print
    with pytest.raises(FreezableError, match="a Plain, which has its own format"):
        trainer_for(own, tmp_path)
    with pytest.raises(FreezableError, match="'modle' matches nothing"):
        trainer_for(llama(), tmp_path, omit="modle")


@scenario(1, 2)
def killed_while_it_saves(ranks):
    """The kills come as the weights of steps 4 and 6 are half written."""

    def train(folder):
        def save_half(value, file, *args, **kwargs):
            save(value, file, *args, **kwargs)
            if isinstance(value, dict) and MANIFEST in value:
                whole = Path(file).read_bytes()
                Path(file).write_bytes(whole[: len(whole) // 2])
                reached(trainer.state.global_step)
                Path(file).write_bytes(whole)
            elif trainer.args.process_index and "rng_state" in str(file):
                reached(trainer.state.global_step)

        save, torch.save = torch.save, save_half
        trainer = trainer_for(llama().bfloat16(), folder, upcast=True, save_total_limit=1)
        states = list(folder.glob("*/trainer_state.json"))
        if states and trainer.args.should_save:
            (torn,) = set(folder.glob("checkpoint-*")) - {states[0].parent}
            with pytest.raises(FreezableError):
                freezable.load_weights(trainer.model, torn)
            shutil.rmtree(torn)
        trainer.train(str(states[0].parent) if states else None)
        trainer.accelerator.wait_for_everyone()
        return len(states), weights(trainer.model), set(stored(folder / "checkpoint-6"))

    _, expected, _ = run_killed(train, ranks=ranks)[0]
    for resumes, result, keys in run_killed(train, kills=[4, 6], ranks=ranks):
        assert (resumes, keys) == (1, {HEAD, UP})
        assert_equal(result, expected)


def as_a_new_process(build):
    """Forked processes would otherwise draw the same numbers."""
    torch.manual_seed(os.getpid())
    return build()


@scenario(1, 2)
def killed_while_it_writes_the_shared_file(ranks):
    """No process has a seed. The second one saves two checkpoints, and the third resumes."""

    def train(folder):
        def save_half(value, file, *args, **kwargs):
            save(value, file, *args, **kwargs)
            if ".shared" in str(file):
                whole = Path(file).read_bytes()
                Path(file).write_bytes(whole[: len(whole) // 2])
                reached("shared")
                Path(file).write_bytes(whole)
            elif trainer.args.process_index and "rng_state" in str(file):
                reached("shared")

        class Kill(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, model, **kwargs):
                if state.global_step == 5 and not is_resumed:
                    torch.save(weights(model), folder / f"at-5-{args.process_index}.pt")
                    reached(5)
                elif state.global_step == 5:
                    assert_equal(weights(model), torch.load(folder / "at-5-0.pt"))

        save, torch.save = torch.save, save_half
        is_resumed = bool(list(folder.glob("*/trainer_state.json")))
        if not is_resumed:
            assert not shared_files(folder) + list(folder.glob("*/pytorch_model.bin"))
        config = llama().config
        model = as_a_new_process(lambda: transformers.LlamaForCausalLM(config))
        trainer = trainer_for(model, folder, Kill(), save_total_limit=1)
        trainer.train(is_resumed or None)
        trainer.accelerator.wait_for_everyone()
        assert is_resumed
        return len(shared_files(folder)), set(stored(folder / "checkpoint-6"))

    assert run_killed(train, kills=["shared", 5], ranks=ranks) == [(1, {HEAD, UP})] * ranks


@scenario()
def moved_and_then_given_another_base():
    """Each process adds a pad token at random, and each step of the story has a process."""

    def in_a_process(function):
        return run_killed(lambda _: function(as_a_new_process(build)))[0]

    def build():
        return from_pretrained(root / "pretrained", tokens=33)

    def train(model):
        trainer_for(model, root / "run").train()
        return weights(model)

    def resume(model):
        trainer_for(model, root / "moved").train(str(root / "moved/checkpoint-2"))
        return weights(model)

    def fail(model):
        trainer = trainer_for(model, root / "moved")
        with refused(model, "the base 'model.safetensors', which is missing or has changed"):
            trainer.train(True)

    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        llama().save_pretrained(root / "pretrained")
        whole = in_a_process(train)
        (root / "run").rename(root / "moved")
        assert_equal(in_a_process(resume), whole)
        scrambled(llama()).save_pretrained(root / "pretrained")
        in_a_process(fail)


@pytest.mark.slow
@pytest.mark.parametrize("name", scenario.names)
def test_in_real_processes(name):
    scenario.check(name)


if __name__ == "__main__":
    llama(), transformers.Trainer  # transformers imports these on first use, so do it only once
    scenario.main()
