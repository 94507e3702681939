"""Checkpoints as people save them. Those that need safetensors are in `integration/`."""

import argparse
import json
import subprocess
import sys
import zipfile

import pytest
import torch
from support.models import Net, assert_equal, backward, container, refused, weights
from torch import nn

from freezable import FreezableWarning, changed_state_dict, load_weights


@pytest.fixture
def source():
    net = Net()
    backward(net)
    return net


def training_state(net):
    optimizer = torch.optim.Adam(net.parameters())
    optimizer.step()
    return {
        "epoch": 3,
        "optimizer": optimizer.state_dict(),
        "rng": torch.get_rng_state(),
        "metrics": {"loss": torch.ones(())},
    }


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "name", ["weights.pt", "no extension", "poids été 重み.bin", "not.safetensors"]
)
def test_either_format_under_any_name(model, source, tmp_path, zipped, name):
    with (tmp_path / name).open("wb") as file:
        torch.save(source.state_dict(), file, _use_new_zipfile_serialization=zipped)
    load_weights(model, str(tmp_path / name))
    assert_equal(weights(model), weights(source))


@pytest.mark.parametrize(
    "contents",
    [
        lambda net: nn.DataParallel(net).state_dict(),
        lambda net: torch.compile(nn.DataParallel(net)).state_dict(),
        lambda net: {name: t.double() for name, t in net.state_dict().items()},
        lambda net: net.state_dict(keep_vars=True),
        lambda net: {"state_dict": net.state_dict(), **training_state(net)},
        lambda net: {"model_state_dict": net.state_dict(), **training_state(net)},
        lambda net: {"run": {"my net": net.state_dict()}, "encoder": {"width": 4}},
    ],
)
@pytest.mark.parametrize("wrap", [lambda m: m, nn.DataParallel])
def test_layouts(model, source, tmp_path, contents, wrap):
    torch.save(contents(source), tmp_path / "saved.pt")
    load_weights(wrap(model), tmp_path)
    assert_equal(weights(model), weights(source))


def test_half_precision(model, source):
    load_weights(model, {name: t.half() for name, t in source.state_dict().items()})
    assert_equal(weights(model), weights(source.half().float()))


@pytest.mark.parametrize("keep_versions", [True, False])
def test_an_old_batch_norm(model, source, keep_versions):
    state = source.state_dict() if keep_versions else weights(source)
    del state["encoder.norm.num_batches_tracked"]
    assert load_weights(model, state).missing_keys == ["encoder.norm.num_batches_tracked"]
    assert_equal(model.encoder.norm.running_mean, source.encoder.norm.running_mean)


def test_a_file_whose_tensors_are_tagged_for_a_gpu(model, source, tmp_path):
    torch.save(source.state_dict(), tmp_path / "cpu.pt")
    with (
        zipfile.ZipFile(tmp_path / "cpu.pt") as old,
        zipfile.ZipFile(tmp_path / "gpu.pt", "w") as new,
    ):
        for name in old.namelist():
            data = old.read(name)
            if name.endswith("data.pkl"):
                assert b"X\x03\0\0\0cpu" in data
                data = data.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0")
            new.writestr(name, data)
    load_weights(model, tmp_path / "gpu.pt")
    assert_equal(weights(model), weights(source))


def test_between_devices(accelerator, model, source, tmp_path):
    torch.save(source.to(accelerator).state_dict(), tmp_path / "gpu.pt")
    load_weights(model, tmp_path / "gpu.pt")
    load_weights(source, model)
    assert_equal(weights(model), weights(source.cpu()))


def test_several_entries_that_could_be_the_weights(model, source):
    saved = {"model": Net().state_dict(), "ema": {"shadow": source.state_dict()}}
    with refused(model, "several entries.*'model', 'ema.shadow'.*key='ema.shadow'"):
        load_weights(model, saved)
    with refused(model, "no dict of weights at key='best'.*'model', 'ema.shadow'"):
        load_weights(model, saved, key="best")
    load_weights(model, saved, key="ema.shadow")
    assert_equal(weights(model), weights(source))


def truncated(zipped):
    def write(path):
        torch.save(Net().state_dict(), path, _use_new_zipfile_serialization=zipped)
        path.write_bytes(path.read_bytes()[:-40])

    return write


def foreign_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "hello")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.touch(), "EOFError"),
        (lambda path: path.write_text("<html>404</html>"), "must be a whole safetensors file"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "lfs pull"),
        (truncated(True), "must be a whole"),
        (truncated(False), "must be a whole"),
        (foreign_zip, "must be a whole"),
        (lambda path: torch.save(Net(), path), "support.models.Net"),
        (lambda path: torch.save({"args": argparse.Namespace()}, path), "argparse.Namespace"),
        (lambda path: torch.jit.script(nn.PReLU()).save(str(path)), "TorchScript"),
        (lambda path: torch.save(torch.ones(1), path), "holds a Tensor, not weights by name"),
        (lambda path: torch.save({"epoch": 3}, path), "holds no weights, only 'epoch'"),
        (lambda path: path.mkdir(), "holds nothing"),
    ],
)
@pytest.mark.filterwarnings("ignore:'torch.load' received a zip file")
def test_a_bad_file_gets_a_message_with_its_path(model, tmp_path, write, message):
    write(tmp_path / "bad.pt")
    with refused(model, f"(?s)bad.pt'.*{message}"):
        load_weights(model, tmp_path / "bad.pt")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_never_runs(model, tmp_path, zipped):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"model": Touch()}, tmp_path / "code.pt", _use_new_zipfile_serialization=zipped)
    with refused(model, "Weights only load failed"):
        load_weights(model, tmp_path / "code.pt")
    assert not (tmp_path / "ran").exists()


def test_the_id_of_a_model_on_a_hub_is_told_from_a_path(model, tmp_path):
    for call in (load_weights, changed_state_dict):
        with refused(model, r"snapshot_download\('HuggingFaceTB/SmolLM2-135M'\)"):
            call(model, "HuggingFaceTB/SmolLM2-135M")
    with refused(model, r"Check the path\.$"):
        load_weights(model, tmp_path / "absent")


def test_shards(model, source, tmp_path):
    folder, state = tmp_path / "shards", source.state_dict()
    folder.mkdir()
    places = {name: f"{name.split('.')[0]}.bin" for name in state}
    for file in set(places.values()):
        torch.save({n: t for n, t in state.items() if places[n] == file}, folder / file)
    with refused(model, "holds 'encoder.bin', 'head.bin'. Pass the path of one file"):
        load_weights(model, folder)

    index = folder / "weights.index.json"
    torch.save(state, tmp_path / "outside.bin")
    for place, message in [
        ("../outside.bin", "points outside its folder"),
        (str(tmp_path / "outside.bin"), "points outside its folder"),
        ("gone.bin", "gone.bin': No such file"),
        ("encoder.bin", "lists 'head.fc.bias' in 'encoder.bin', which lacks it"),
        (3, "not a shard index"),
    ]:
        index.write_text(json.dumps({"weight_map": {**places, "head.fc.bias": place}}))
        with refused(model, message):
            load_weights(model, folder)
    index.write_text('{"weight_map": {},}')
    with refused(model, "not a shard index.*line 1 column"):
        load_weights(model, folder)
    index.write_text(json.dumps({"weight_map": places}), encoding="utf-8-sig")
    load_weights(model, folder)
    load_weights(model, index.rename(folder / "INDEX.JSON"))
    assert_equal(weights(model), weights(source))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_makes_no_second_copy(tmp_path):
    torch.save({str(i): torch.ones(4 << 20) for i in range(8)}, tmp_path / "big.pt")  # 128 MiB
    script = """if True:
        import torch, freezable

        def anonymous():
            return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) / 1024

        model = torch.nn.ParameterList(torch.full((4 << 20,), 2.0) for _ in range(8))
        model.register_load_state_dict_post_hook(lambda *_: print(anonymous() - before))
        before = anonymous()
        freezable.load_weights(model, "big.pt")
    """
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert float(result.stdout) < 16


def prefixed(net):
    return container(model=net).state_dict()


def test_the_report_names_the_entry(model, source):
    state = source.state_dict()
    assert load_weights(model, state).key is load_weights(model, source).key is None
    assert load_weights(model, {"run": {"net": state}, "epoch": 1}).key == "run.net"
    assert load_weights(model, {"a": state, "b": state}, key="b").key == "b"


def test_an_average_beside_prefixed_weights_is_not_read_unsaid(model, source):
    saved = {"state_dict": prefixed(source), "ema": Net().state_dict()}
    with pytest.warns(FreezableWarning, match="'ema'.* key='state_dict', rename={'model': ''}"):
        assert load_weights(model, saved).key == "ema"
    load_weights(model, saved, key="state_dict", rename={"model": ""})
    assert_equal(weights(model), weights(source))
    assert load_weights(container(model=model), saved).key == "state_dict"
    saved = {"state_dict": source.state_dict(), "ema": prefixed(Net())}
    with pytest.warns(FreezableWarning, match="key='state_dict', rename={'': 'model'}"):
        load_weights(container(model=model), saved)


def test_prefixed_weights_are_told_from_other_state(model, source):
    saved = {"state_dict": prefixed(source), "callbacks": {"Best": {"score": torch.ones(())}}}
    with refused(model, "(?s)The weights in 'state_dict' do not fit.*rename={'model': ''}"):
        load_weights(model, saved)
    with refused(nn.Linear(3, 3), "several entries.*key='state_dict'"):
        load_weights(nn.Linear(3, 3), saved)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [1, 3, 4, 5])
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_other_pickle_protocols(model, source, tmp_path, protocol, zipped):
    path = tmp_path / "weights.pt"
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    torch.save(source.state_dict(), path, **options)
    if protocol == 3:
        load_weights(model, path)
    else:
        with refused(model, "weights_only=True"):
            load_weights(model, path)
        load_weights(model, torch.load(path, weights_only=False))
    assert_equal(weights(model), weights(source))


def test_folders_and_empty_paths(model, source, tmp_path, monkeypatch):
    torch.save(source.state_dict(), tmp_path / "best.weights")
    with refused(model, "holds 'best.weights'. Pass the path of one file"):
        load_weights(model, tmp_path)
    (tmp_path / "best.weights").rename(tmp_path / "model_best.pth.tar")
    (tmp_path / "._model_best.pth.tar").write_bytes(b"\0\5\26\7")
    monkeypatch.chdir(tmp_path)
    with refused(model, "The path is empty"):
        load_weights(model, "")
    load_weights(model, ".")
    assert_equal(weights(model), weights(source))
