"""Lightning checkpoints that leave out what a file holds."""

import copy
import os
import pickle
import tempfile
import warnings

import pytest
import torch
from support.kills import Restarts, reached, run_killed
from support.models import assert_equal, refused, weights
from torch import nn
from torch.utils.data import DataLoader

import freezable
from freezable import FreezableError

L = pytest.importorskip("lightning")
import fsspec  # noqa: E402
from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402
from lightning.pytorch.strategies import ModelParallelStrategy  # noqa: E402
from lightning.pytorch.tuner import Tuner  # noqa: E402

from freezable.lightning import FreezeCallback  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "error::freezable.FreezableWarning")
scenario = Restarts(__file__)
MANIFEST = "freezable:read_with_load_weights"
HEAD = {MANIFEST, "head.weight", "head.bias"}
DATA = torch.arange(32.0).view(8, 4).sin()


class Student(L.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        self.seed = seed
        self.build()

    def build(self):
        torch.manual_seed(self.seed)
        self.backbone = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        self.teacher, self.head = nn.Linear(4, 2), nn.Linear(4, 2)
        freezable.freeze(self, "teacher")

    def training_step(self, x):
        reached(self.global_step)
        return self.loss(x)

    def test_step(self, x):
        self.log("loss", self.loss(x))

    def loss(self, x):
        return (
            (self.head(self.backbone(x.to(self.dtype))) - self.teacher(x.to(self.dtype)))
            .square()
            .mean()
        )

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

    def train_dataloader(self):
        return DataLoader(DATA, 4 // self.trainer.world_size)

    test_dataloader = train_dataloader


def trainer(
    folder, epochs=1, *more, omit="backbone, teacher", base=None, weights_only=False, **options
):
    """It saves each epoch, of two steps. The backbone's last layer trains from epoch 2."""
    callbacks = [
        FreezeCallback({0: "head", 2: "head, backbone.2"}, unit="epoch", omit=omit, base=base),
        ModelCheckpoint(
            folder,
            "{epoch}",
            save_top_k=-1,
            save_weights_only=weights_only,
            enable_version_counter=False,
        ),
    ]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"accelerator": "cpu", "default_root_dir": folder, **quiet, **options}
    return L.Trainer(max_epochs=epochs, callbacks=[*callbacks, *more], **options)


def stored(file):
    return set(torch.load(file)["state_dict"])


def shared_files(folder):
    return sorted(folder.glob("*.shared"))


@scenario(1, 2)
def killed_again_and_again(ranks):
    """Each resume has another seed on each rank."""

    def train(folder, omit="backbone, teacher"):
        strategy = "ddp_find_unused_parameters_true" if ranks > 1 else "auto"
        files = sorted(folder.glob("*.ckpt"))
        run = trainer(folder, 5, omit=omit, devices=ranks, strategy=strategy)
        model = Student(seed=10 * len(files) + int(os.environ.get("RANK", 0)))
        run.fit(model, ckpt_path=files[-1] if files else None)
        assert len(shared_files(folder)) == bool(omit)
        return weights(model), [stored(file) for file in sorted(folder.glob("*.ckpt"))]

    expected, _ = run_killed(lambda folder: train(folder, omit=()), ranks=ranks)[0]
    # In the first stage, at the start of the second, and after the backbone has changed.
    for result, keys in run_killed(train, kills=[3, 4, 7], ranks=ranks):
        assert_equal(result, expected)
        assert keys == [HEAD] * 2 + [HEAD | {"backbone.2.weight", "backbone.2.bias"}] * 3


@scenario()
def killed_and_resumed_through_fsspec():
    """The second process has another seed, so it has to fetch the shared file through the URL."""

    def train(folder):
        url, files = folder.as_uri(), sorted(folder.glob("*.ckpt"))
        latest = f"{url}/{files[-1].name}" if files else None
        model = Student(seed=len(files))
        run = trainer(folder, 3)
        # Lightning 2.6's `ModelCheckpoint` would take a `file://` argument for a relative path.
        run.checkpoint_callback.dirpath = url
        run.fit(model, ckpt_path=latest)
        assert run.checkpoint_callback.best_model_path == f"{url}/epoch=2.ckpt"
        assert len(shared_files(folder)) == 1
        return weights(model), latest, stored(folder / "epoch=1.ckpt")

    expected, _, _ = run_killed(train)[0]
    result, resumed_from, keys = run_killed(train, kills=[3])[0]
    assert resumed_from.startswith("file://")
    assert resumed_from.endswith("/epoch=0.ckpt")
    assert_equal(result, expected)
    assert keys == HEAD


@pytest.mark.parametrize("weights_only", [False, True])
def test_who_reads_the_file(tmp_path, weights_only):
    trainer(tmp_path, weights_only=weights_only).fit(model := Student())
    file = tmp_path / "epoch=0.ckpt"
    assert stored(file) == HEAD
    trainer(tmp_path).test(tested := Student(), ckpt_path=file, verbose=False)
    freezable.load_weights(loaded := Student(), file)
    assert_equal(weights(tested), weights(model))
    assert_equal(weights(loaded), weights(model))
    with pytest.raises(RuntimeError, match="read_with_load_weights"):
        Student.load_from_checkpoint(file)


def test_another_seed_loads_from_a_folder_that_has_moved(tmp_path):
    trainer(tmp_path / "run", 2).fit(whole := Student())
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    report = freezable.load_weights(loaded := Student(seed=1), moved / "epoch=1.ckpt")
    assert_equal(weights(loaded), weights(whole))
    assert "teacher.weight" in report.loaded_keys
    assert "backbone.1.running_mean" not in report.loaded_keys  # it was the same already

    trainer(tmp_path / "next", 2).fit(resumed := Student(seed=2), ckpt_path=moved / "epoch=0.ckpt")
    assert_equal(weights(resumed), weights(whole))
    assert stored(tmp_path / "next/epoch=1.ckpt") == HEAD
    assert [f.name for f in shared_files(tmp_path / "next")] == [shared_files(moved)[0].name]


def test_the_best_checkpoint_is_tested_after_a_later_stage(tmp_path):
    class Worsening(Student):
        def on_train_epoch_end(self):
            self.log("rank", float(self.current_epoch))
            seen.append(weights(self))

    seen, run = [], trainer(tmp_path, 4, omit="*")
    run.callbacks[1] = ModelCheckpoint(tmp_path, monitor="rank", save_top_k=1)
    run.fit(model := Worsening())
    assert not torch.equal(model.backbone[2].weight, seen[0]["backbone.2.weight"])
    run.test(ckpt_path="best", verbose=False)
    assert_equal(weights(model), seen[0])
    assert sorted(file.suffix for file in tmp_path.iterdir()) == [".ckpt", ".shared"]


def test_a_resume_in_the_same_process_after_a_later_stage(tmp_path):
    trainer(tmp_path, 3, omit="*").fit(model := Student())
    whole = weights(model)
    trainer(tmp_path, 3, omit="*").fit(model, ckpt_path=tmp_path / "epoch=0.ckpt")
    assert_equal(weights(model), whole)
    assert len(shared_files(tmp_path)) == 1


def test_saving_and_resuming_through_fsspec(tmp_path):
    url, memory = f"memory://{tmp_path.name}/run", fsspec.filesystem("memory")
    trainer(url, 2).fit(whole := Student())
    names = sorted(memory.ls(url, detail=False))
    assert [name.rpartition(".")[2] for name in names] == ["ckpt", "ckpt", "shared"]
    trainer(tmp_path, 2).fit(resumed := Student(seed=1), ckpt_path=f"{url}/epoch=0.ckpt")
    assert_equal(weights(resumed), weights(whole))
    memory.pipe(names[-1], b"damaged")
    with refused(other := Student(seed=1), r"Cannot read 'freezable-\w+.shared' in 'memory:"):
        trainer(url).test(other, ckpt_path=f"{url}/epoch=0.ckpt")
    memory.rm(url, recursive=True)


def test_a_base_stands_in_for_the_shared_file(tmp_path):
    """It has the backbone's own names, as a pretrained file would."""
    model, base, folder = Student(), tmp_path / "backbone.pt", tmp_path / "run"
    torch.save(model.backbone.state_dict(), base)
    trainer(folder, omit="backbone", base=base).fit(model)
    assert not shared_files(folder)
    file = folder / "epoch=0.ckpt"
    trainer(folder, 2, omit="backbone", base=base).fit(resumed := Student(seed=1), ckpt_path=file)
    assert_equal(weights(resumed.backbone), weights(model.backbone))
    assert "backbone.0.weight" not in stored(folder / "epoch=1.ckpt")
    assert not shared_files(folder)

    torch.save(Student(seed=2).backbone.state_dict(), base)
    with refused(other := Student(seed=1), "base 'backbone.pt', which is missing or has changed"):
        trainer(folder, omit="backbone", base=base).test(other, ckpt_path=file)
    base.unlink()
    trainer(folder, 2, omit="backbone", base=base).fit(Student(), ckpt_path=file)
    with pytest.raises(FreezableError, match="Cannot read '.*backbone.pt'"):
        trainer(tmp_path / "new", base=base).fit(Student())


def test_a_base_that_changes_during_the_run_is_no_longer_relied_on(tmp_path):
    class Overwriting(Student):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                torch.save({"teacher.weight": torch.ones(2, 4)}, base)

    model, base = Overwriting(), tmp_path / "base.pt"
    torch.save(model.state_dict(), base)
    trainer(tmp_path, 2, base=base).fit(model)
    freezable.load_weights(loaded := Student(seed=1), tmp_path / "epoch=1.ckpt")
    assert_equal(weights(loaded), weights(model))


def test_only_the_rows_that_train_are_stored(tmp_path):
    run = fit_the_backbone(model := Student(), tmp_path, "head.weight[1:]", omit="*")
    file = tmp_path / "epoch=0.ckpt"
    assert stored(file) == {MANIFEST, "head.weight:rows"}
    run.test(tested := Student(seed=1), ckpt_path=file, verbose=False)
    assert_equal(weights(tested), weights(model))


def test_a_damaged_shared_file_is_named_and_a_new_run_replaces_it(tmp_path):
    trainer(tmp_path).fit(model := Student())
    (shared,), file = shared_files(tmp_path), tmp_path / "epoch=0.ckpt"
    state = torch.load(shared)
    damages = {
        "has other values": {k: v + 1 if torch.is_tensor(v) else v for k, v in state.items()},
        "newer freezable, in format 2": {**state, "freezable:shared_version": 2},
        "is some other file": [],
    }
    for message, damaged in damages.items():
        torch.save(damaged, shared)
        with refused(other := Student(seed=1), f"{shared.name}.*{message}"):
            freezable.load_weights(other, file)
    torch.save(damages["has other values"], shared)
    trainer(tmp_path).fit(Student())
    freezable.load_weights(other, file)
    assert_equal(weights(other), weights(model))


def test_a_missing_shared_file_and_a_damaged_checkpoint_are_refused(tmp_path):
    trainer(tmp_path).fit(model := Student())
    (shared,), file = shared_files(tmp_path), tmp_path / "epoch=0.ckpt"
    shared.unlink()
    other = Student(seed=1)
    before = weights(other)
    message = f"(?s)epoch=0.ckpt'.*other values in 'backbone.0.w.*{shared.name}', which is in none"
    with pytest.raises(FreezableError, match=message):
        trainer(tmp_path, 2).fit(other, ckpt_path=file)
    assert_equal(weights(other), before)
    with refused(other, message):
        freezable.load_weights(other, file)
    freezable.load_weights(same := Student(), file)
    assert_equal(weights(same), weights(model))
    checkpoint = torch.load(file)
    checkpoint["state_dict"]["head.bias"] += 1
    torch.save(checkpoint, file)
    with pytest.raises(FreezableError, match="epoch=0.ckpt' holds compact changes that are damag"):
        trainer(tmp_path).test(Student(), ckpt_path=file)


def test_what_has_trained_is_saved_by_every_later_run(tmp_path):
    """It is frozen and still in those runs, but no program would rebuild it."""
    trainer(tmp_path / "first", 3).fit(model := Student())
    trainer(tmp_path / "again").fit(model)
    resumed, evaluation = Student(), trainer(tmp_path / "resumed")
    evaluation.test(resumed, ckpt_path=tmp_path / "again/epoch=0.ckpt", verbose=False)
    evaluation.save_checkpoint(tmp_path / "copy.ckpt")
    assert stored(tmp_path / "copy.ckpt") == HEAD | {"backbone.2.weight", "backbone.2.bias"}
    freezable.load_weights(loaded := Student(), tmp_path / "copy.ckpt")
    assert_equal(weights(loaded), weights(model))
    evaluation.test(model, ckpt_path=tmp_path / "first/epoch=0.ckpt", verbose=False)
    assert_equal(weights(model.backbone), weights(Student().backbone))


class BuiltInSetup(Student):
    def __init__(self):
        L.LightningModule.__init__(self)
        self.seed = 0

    def setup(self, stage):
        self.build()


class BuiltInConfigureModel(BuiltInSetup):
    def setup(self, stage):
        pass

    def configure_model(self):
        self.build()


class LoadedInSetup(Student):
    def setup(self, stage):
        nn.init.eye_(self.backbone[0].weight)


class ChangedLater(Student):
    """A restore comes before this, so the change has to be saved."""

    def on_fit_start(self):
        nn.init.eye_(self.teacher.weight)


class WithOwnHooks(Student):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["copy"] = checkpoint["state_dict"]["teacher.bias"]

    def on_load_checkpoint(self, checkpoint):
        assert torch.equal(checkpoint["copy"], checkpoint["state_dict"]["teacher.bias"])


class Compiled(Student):
    def build(self):
        super().build()
        self.teacher = torch.compile(self.teacher, backend="eager")

    def loss(self, x):
        return self.head(self.backbone(x)).square().mean()


@pytest.mark.parametrize(
    ("build", "precision", "also"),
    [
        (BuiltInSetup, "32", ()),
        (BuiltInConfigureModel, "32", ()),
        (LoadedInSetup, "32", ()),
        (ChangedLater, "32", ["teacher.weight"]),
        (WithOwnHooks, "32", ()),
        (Compiled, "32", ()),
        (Student, "bf16-true", ()),
        (Student, "64-true", ()),
    ],
)
def test_ways_to_build_a_module(tmp_path, build, precision, also):
    warnings.filterwarnings("ignore", ".*in bfloat16 with no master weights")
    trainer(tmp_path, 2, precision=precision).fit(whole := build())
    run, resumed = trainer(tmp_path / "resumed", 2, precision=precision), build()
    run.fit(resumed, ckpt_path=tmp_path / "epoch=0.ckpt")
    assert stored(tmp_path / "resumed/epoch=1.ckpt") == {*HEAD, *also}
    if precision != "64-true":  # Lightning restores into the float32 module, and then converts it
        assert_equal(weights(resumed), weights(whole))


def test_a_lazy_layer_is_saved(tmp_path):
    model, run = Student(), trainer(tmp_path)
    model.backbone[0] = nn.LazyLinear(4)
    run.callbacks[0] = FreezeCallback(omit="backbone.0, teacher")
    run.fit(model)
    left_out = set(model.state_dict()) - stored(tmp_path / "epoch=0.ckpt")
    assert left_out == {"teacher.weight", "teacher.bias"}


@pytest.mark.parametrize("epoch", [0, 2])
def test_an_upcast_run_resumes_bit_for_bit(tmp_path, epoch):
    def fit(folder, **options):
        model, run = Student().bfloat16(), trainer(folder, 4, precision="bf16-mixed")
        stages = {0: "head", 2: "head, backbone.2"}
        run.callbacks[0] = FreezeCallback(stages, unit="epoch", upcast=True, omit="backbone")
        run.fit(model, **options)
        return weights(model)

    whole, file = fit(tmp_path), tmp_path / f"epoch={epoch}.ckpt"
    assert "backbone.0.weight" not in stored(file)
    assert_equal(fit(tmp_path / "resumed", ckpt_path=file), whole)


def test_a_rotation_resumes_bit_for_bit(tmp_path):
    def fit(folder, **options):
        model, run = Student().bfloat16(), trainer(folder, 3, precision="bf16-mixed")
        turns = freezable.Rotation("backbone", every=1, order="descending", always="head")
        run.callbacks[0] = FreezeCallback(turns, unit="epoch", upcast=True, omit="*")
        run.fit(model, **options)
        return weights(model)

    whole, file = fit(tmp_path), tmp_path / "epoch=1.ckpt"
    assert "backbone.0.weight" not in stored(file)
    assert_equal(fit(tmp_path / "resumed", ckpt_path=file), whole)


def test_beside_weight_averaging(tmp_path):
    pytest.importorskip("lightning", "2.6")
    from lightning.pytorch.callbacks import EMAWeightAveraging

    trainer(tmp_path, 2, EMAWeightAveraging()).fit(whole := Student())
    run = trainer(tmp_path / "resumed", 2, EMAWeightAveraging())
    run.fit(resumed := Student(), ckpt_path=tmp_path / "epoch=0.ckpt")
    assert MANIFEST in stored(tmp_path / "epoch=0.ckpt")
    assert set(torch.load(tmp_path / "epoch=0.ckpt")["current_model_state"]) == HEAD
    assert_equal(weights(resumed), weights(whole))


def test_the_tuner_gets_a_later_start_back(tmp_path):
    run = trainer(tmp_path, 2)
    run.fit(model := Student())
    before, run.fit_loop.max_epochs = weights(model), 9
    Tuner(run).lr_find(model, num_training=3, update_attr=False)
    assert_equal(weights(model), before)


def test_a_generator_as_the_selector(tmp_path):
    trainer(tmp_path, omit=(model := Student()).teacher.parameters()).fit(model)
    assert set(model.state_dict()) - stored(tmp_path / "epoch=0.ckpt") == {
        "teacher.weight",
        "teacher.bias",
    }


def test_the_tuner_gets_its_start_back(tmp_path):
    model = Student()
    before = weights(model)
    run = trainer(tmp_path)
    run.callbacks[0] = FreezeCallback(omit="backbone")
    Tuner(run).lr_find(model, num_training=3, update_attr=False)
    assert_equal(weights(model), before)


def test_a_teacher_that_only_training_needs(tmp_path):
    trainer(tmp_path).fit(model := Student())
    alone = Student()
    del alone.teacher
    alone.strict_loading, alone.loss = False, lambda x: x.sum()
    trainer(tmp_path).test(alone, ckpt_path=tmp_path / "epoch=0.ckpt", verbose=False)
    assert_equal(alone.head.weight, model.head.weight)


def test_other_trainers_and_copies_save_everything(tmp_path):
    run, model = trainer(tmp_path), Student()
    run.callbacks[0] = pickle.loads(pickle.dumps(run.callbacks[0]))
    run.fit(model)
    assert stored(tmp_path / "epoch=0.ckpt") == HEAD
    assert "on_save_checkpoint" not in vars(copy.deepcopy(model))
    trainer(tmp_path / "plain", omit=()).fit(model)
    assert stored(tmp_path / "plain/epoch=0.ckpt") == set(model.state_dict())


class Renamed(Student):
    """Its checkpoints have other names, as they do when a hook strips `_orig_mod.`."""

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {f"old.{k}": v for k, v in checkpoint["state_dict"].items()}

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {k[4:]: v for k, v in checkpoint["state_dict"].items()}


def test_the_modules_own_hooks_may_rename_keys(tmp_path):
    trainer(tmp_path).fit(model := Renamed())
    file = tmp_path / "epoch=0.ckpt"
    assert stored(file) == {MANIFEST, "old.head.weight", "old.head.bias"}
    trainer(tmp_path).test(tested := Renamed(), ckpt_path=file, verbose=False)
    assert_equal(weights(tested), weights(model))
    trainer(tmp_path).test(other := Renamed(seed=1), ckpt_path=file, verbose=False)
    assert_equal(weights(other), weights(model))


def test_the_modules_own_hook_may_build_what_was_omitted(tmp_path):
    class Late(Student):
        def on_load_checkpoint(self, _):
            self.build()

    trainer(tmp_path).fit(model := Student())
    del (late := Late()).teacher
    trainer(tmp_path).test(late, ckpt_path=tmp_path / "epoch=0.ckpt", verbose=False)
    assert_equal(weights(late), weights(model))


@pytest.mark.parametrize("omit", [(), None])
def test_lax_loading_does_not_accept_another_base(tmp_path, omit):
    trainer(tmp_path).fit(Student())
    (other := Student(seed=1)).strict_loading = False
    with pytest.raises(FreezableError, match="Pass FreezeCallback the same omit="):
        trainer(tmp_path, omit=omit).test(other, ckpt_path=tmp_path / "epoch=0.ckpt")


def test_refusals(tmp_path):
    with pytest.raises(FreezableError, match="'backbon' matches nothing"):
        trainer(tmp_path, omit="backbon").fit(Student())
    with pytest.raises(TypeError):
        FreezeCallback(omit=3)
    with pytest.raises(TypeError, match="`base` must be"):
        FreezeCallback(omit="*", base={})
    with pytest.raises(FreezableError, match="Add omit='.', or drop base="):
        FreezeCallback(base="base.pt")
    run = trainer(tmp_path, strategy=ModelParallelStrategy())
    with pytest.raises(FreezableError, match="omit= does not work under ModelParallelStrategy"):
        run.callbacks[0].setup(run, Student(), "fit")


def fit_the_backbone(model, folder, stage="*", omit="backbone", base=None):
    run = trainer(folder)
    run.callbacks[0] = FreezeCallback({0: stage}, unit="epoch", omit=omit, base=base)
    run.fit(model)
    return run


@pytest.mark.parametrize("stage", ["*", "head, backbone.2"])
@pytest.mark.parametrize("name", ["last.ckpt", "next.ckpt"])
def test_a_run_that_starts_from_loaded_changes_keeps_them(tmp_path, stage, name):
    fit_the_backbone(Student(), tmp_path, stage).save_checkpoint(tmp_path / "last.ckpt")
    freezable.load_weights(model := Student(), tmp_path / "last.ckpt")
    fit_the_backbone(model, tmp_path, "head").save_checkpoint(tmp_path / name)
    freezable.load_weights(loaded := Student(), tmp_path / name)
    assert_equal(weights(loaded), weights(model))
    assert "backbone.0.weight" not in stored(tmp_path / name)


def test_a_base_that_a_checkpoint_overwrites_is_not_relied_on(tmp_path):
    fit_the_backbone(Student(), tmp_path, omit=()).save_checkpoint(file := tmp_path / "last.ckpt")
    freezable.load_weights(model := Student(), file)
    fit_the_backbone(model, tmp_path, "head", base=file).save_checkpoint(file)
    for saved in (file, tmp_path / "epoch=0.ckpt"):
        assert "backbone.0.weight" not in stored(saved)
        freezable.load_weights(loaded := Student(), saved)
        assert_equal(weights(loaded), weights(model))


@scenario()
def spawned_twice():
    """The second run starts from the first one's weights, and trains no further than epoch 0."""
    with tempfile.TemporaryDirectory() as folder:
        model = Student()
        for epochs in (3, 1):
            strategy = "ddp_spawn_find_unused_parameters_true"
            trainer(folder, epochs, devices=2, strategy=strategy).fit(model)
        freezable.load_weights(loaded := Student(), f"{folder}/epoch=0.ckpt")
        assert_equal(weights(loaded), weights(model))
        assert "backbone.0.weight" not in stored(f"{folder}/epoch=0.ckpt")


@pytest.mark.slow
@pytest.mark.parametrize("name", scenario.names)
def test_in_real_processes(name):
    scenario.check(name)


if __name__ == "__main__":
    scenario.main()
