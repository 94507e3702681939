"""What a pass over stored weights computes, and how they follow the freeze."""

import copy
import errno
import gc
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from support.device_counts import live_bytes
from support.scripts import run_script
from support.stored import WAYS, Net, assert_same_values, error, stored_names, tokens, twins
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import freezable
from freezable import (
    FreezableError,
    compress_frozen,
    freeze,
    offload_frozen,
    train_only,
    unfreeze,
)

each_way = pytest.mark.parametrize("way", WAYS)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
LAYERS = [f"layers.{i}.0.weight" for i in range(3)]


def results(model, x, autocast=False):
    model.zero_grad()
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        output = model(x)
    output.float().square().sum().backward()
    return output, model.gain.grad


class Scaled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.gain = inner, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.inner(x * self.gain)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 50, 50))

    def forward(self, x):
        return x @ self.weight[1] + x @ self.weight[3].t() + (x @ self.weight).sum(0)


PARTS = {
    "odd sizes": (lambda: nn.Linear(67, 71), (3, 2, 67)),
    "convolution": (lambda: nn.Conv2d(24, 24, 3), (2, 24, 5, 5)),
    "channels last": (
        lambda: nn.Conv2d(24, 24, 3).to(memory_format=torch.channels_last),
        (2, 24, 5, 5),
    ),
    "transposed convolution": (lambda: nn.ConvTranspose1d(48, 48, 2), (2, 48, 5)),
    "attention": (lambda: nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), (2, 5, 64)),
    "experts": (Experts, (3, 50)),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("part", [*PARTS, "table"])
@each_way
def test_outputs_and_gradients_are_those_of_the_plain_model(way, part, autocast):
    if part == "table":
        (model, twin), x = twins(), tokens()
    else:
        build, shape = PARTS[part]
        (model, twin), x = twins(build=lambda: Scaled(build())), torch.randn(shape)
    WAYS[way](model)
    assert stored_names(model)
    (output, grad), (exact, exact_grad) = results(model, x, autocast), results(twin, x, autocast)
    if way != "int8":
        assert torch.equal(output, exact)
        assert torch.equal(grad, exact_grad)
    else:
        assert 0 < error(output, exact) < 0.02
        assert part == "attention" or error(grad, exact_grad) < 0.03  # its norm cancels the gain
    with torch.no_grad():
        expected = model.eval()(x)
        assert way == "int8" or torch.equal(expected, twin.eval()(x))
    with torch.inference_mode():
        assert torch.equal(model(x), expected)


def test_the_backward_pass_reads_the_values_that_the_forward_pass_read(device):
    layer = freeze(nn.Linear(64, 64, bias=False).to(device))
    compress_frozen(layer)
    x = torch.eye(64).to(device).requires_grad_()
    for forward in (layer, lambda x: x @ layer.weight.t()):
        output = forward(x)
        assert torch.equal(output, layer.weight.t()) == (forward is not layer)
        assert torch.equal(torch.autograd.grad(output, x, x.detach())[0], output.t())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_matrix_is_expanded_in_slices(dtype):
    layer = freeze(nn.Linear(512, 12_345, bias=False, dtype=dtype))
    twin, x = copy.deepcopy(layer), torch.randn(2, 512, dtype=dtype, requires_grad=True)
    compress_frozen(layer)
    with freezable.measure(layer) as cost:
        (grad,) = torch.autograd.grad((output := layer(x)).square().sum(), x)
    assert cost.peak - cost.weights < twin.weight.nbytes / 2
    assert error(output, twin(x)) < 0.01
    assert error(grad, torch.autograd.grad(twin(x).square().sum(), x)[0]) < 0.01


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
@each_way
def test_checkpointing_changes_no_gradient(way, autocast, reentrant):
    model, _ = twins()
    WAYS[way](model)
    _, expected = results(model, tokens(), autocast)
    inner = model.layers.forward
    model.layers.forward = lambda x: checkpoint(inner, x, use_reentrant=reentrant)
    assert torch.equal(results(model, tokens(), autocast)[1], expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_int8_is_close_in_blocks_of_any_size_of_value(dtype):
    table = freeze(nn.Embedding(64, 128, dtype=dtype))
    table.weight[0], table.weight[1, :64], table.weight[2, 64:] = 0, 1e-3, 3e4
    compress_frozen(table)
    found, exact = table(torch.arange(64)).view(-1, 64), table.weight.view(-1, 64)
    assert ((found - exact).abs() <= 0.01 * exact.abs().amax(1, keepdim=True)).all()


@each_way
def test_stored_weights_follow_freezes_and_releases(way):
    model, twin = twins()
    identities = list(map(id, model.parameters()))
    handle = WAYS[way](model, "layers")
    loss = model(tokens()).sum()  # its graph stays alive, as in any loop
    for one in (model, twin):
        unfreeze(one, "layers.1")
    assert stored_names(model) == [LAYERS[0], LAYERS[2]]
    loss.backward()
    assert_same_values(model, twin)
    model(tokens()).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    trained = model.layers[1][0].weight.clone()
    assert not torch.equal(trained, twin.layers[1][0].weight)
    freeze(model, "layers.1")
    model.layers(torch.ones(64))
    assert stored_names(model) == LAYERS
    handle.remove()
    assert torch.equal(model.layers[1][0].weight, trained)
    assert list(map(id, model.parameters())) == identities
    for mine, theirs in zip(model.modules(), twin.modules()):
        assert not {"forward", "_apply", "_save_to_state_dict"} & vars(mine).keys()
        assert [vars(p) for p in mine.parameters()] == [vars(p) for p in theirs.parameters()]


def test_a_graph_outlives_a_release_and_a_freeze_inside_one_autocast_block():
    model, twin = twins(build=lambda: Scaled(nn.Conv1d(64, 64, 1)))
    offload_frozen(model)
    for one in (model, twin):
        losses = []
        for autocast in (False, True):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                for verb in (unfreeze, freeze):
                    losses.append(verb(one, "inner")(torch.ones(1, 64, 2)).float().sum())
        assert one is twin or stored_names(model) == ["inner.weight"]
        unfreeze(one, "inner")
        sum(losses).backward()
    assert torch.equal(model.gain.grad, twin.gain.grad)
    assert torch.equal(model.inner.weight.grad, twin.inner.weight.grad)


@pytest.mark.parametrize("is_released", [False, True])
def test_a_gradient_from_before_a_freeze_arrives_as_in_the_plain_model(is_released, device):
    layer = nn.Linear(64, 64).to(device)
    twin, x = copy.deepcopy(layer), torch.ones(64).to(device)
    offload_frozen(layer)
    for one in (layer, twin):
        one.weight.register_hook(lambda gradient: 2 * gradient)
        loss = one(x).sum()
        one.requires_grad_(False)(x)
        one.requires_grad_(is_released)
        loss.backward()
    assert (
        torch.equal(layer.weight.grad, twin.weight.grad)
        if is_released
        else layer.weight.grad is None
    )


def test_the_old_memory_goes_with_the_last_graph(simulated):
    layer = nn.Linear(256, 256, bias=False).to(simulated)
    loss = layer(torch.ones(256).to(simulated)).sum()
    offload_frozen(freeze(layer))
    before = live_bytes()
    del loss
    assert before - live_bytes() >= layer.weight.nbytes


@each_way
def test_trimming_activations_and_functional_transforms_change_no_gradient(way):
    model, _ = twins(build=lambda: Scaled(nn.Sequential(nn.Conv1d(64, 64, 1), nn.ReLU())))
    WAYS[way](model)
    x = torch.randn(2, 64, 32)
    with freezable.trim_activations(model):
        trimmed = results(model, x, autocast=True)[1]
    assert torch.equal(trimmed, results(model, x, autocast=True)[1])
    (expected,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x)
    found = torch.vmap(torch.func.grad(lambda one: model(one).sum()))(x)
    assert error(found, expected) < 1e-5


def test_a_block_changes_nothing():
    model = freeze(Net(), "embed")
    compress_frozen(model)
    with freezable.as_frozen(model):
        model(tokens())
        assert stored_names(model) == ["embed.weight"]
    assert stored_names(model) == ["embed.weight"]


def test_flags_that_are_set_by_hand_are_followed_and_hooks_are_kept():
    layer, calls = nn.Linear(64, 64), []
    layer.weight.register_hook(lambda _: calls.append("hook"))
    layer.weight.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    layer.weight.note = "kept"
    compress_frozen(layer)
    layer.requires_grad_(False)(torch.ones(64))
    assert stored_names(layer) == ["weight"]
    layer.weight.requires_grad = True
    assert stored_names(layer) == []
    layer(torch.ones(64)).sum().backward()
    assert calls == ["hook", "accumulated"]
    assert vars(layer.weight) == {"note": "kept"}


def test_entries_of_a_stored_weight_can_be_released():
    model, twin = twins()
    offload_frozen(model)
    for one in (model, twin):
        train_only(one, freezable.entries("embed.weight", [0, 7]))
        one(tokens()).sum().backward()
        torch.optim.AdamW(one.parameters()).step()
    assert stored_names(model) == LAYERS
    assert_same_values(model, twin)


@pytest.mark.parametrize("first", ["upcast", "storage"])
def test_an_upcast_rotation_trains_as_without_offloading(first, device):
    model = freeze(Net().bfloat16().to(device))
    twin = copy.deepcopy(model)
    if first == "upcast":
        freezable.upcast_trainable(model)
    offload_frozen(model)
    for one in (model, twin):
        optimizer = torch.optim.AdamW(one.parameters(), lr=0.01)
        rotation = freezable.Rotation("layers", every=1, order="ascending")
        upcast = freezable.upcast_trainable(one)
        for step in range(5):
            rotation.apply(one, step, optimizer)
            with torch.autocast(device, torch.bfloat16):
                loss = one(tokens(device)).float().square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            assert one is twin or {*LAYERS} - {*stored_names(one)} == {LAYERS[step % 3]}
        upcast.remove()
    assert_same_values(model, twin)


def test_an_upcast_layer_that_was_stored_after_its_stage_is_rounded_back():
    model = train_only(Net().bfloat16(), "layers.0")
    twin = copy.deepcopy(model)
    compress_frozen(model)
    for one in (model, twin):
        with freezable.upcast_trainable(one), torch.autocast("cpu", torch.bfloat16):
            one.layers[0][0].weight.data += 1e-3
            train_only(one, "layers.1")(tokens())
            assert one.layers[0][0].weight.dtype == torch.float32
    assert LAYERS[0] in stored_names(model)
    assert_same_values(model, twin)


@each_way
def test_verify_passes_and_notices_a_write(way, device):
    model, _ = twins(device)
    WAYS[way](model)
    with freezable.verify(model):
        model(tokens(device)).sum().backward()

    def step_and_write():
        with freezable.verify(model):
            model(tokens(device)).sum().backward()
            model.layers[0][0].weight[3, 3] += 1e-6

    with pytest.raises(freezable.VerificationError, match="layers.0.0.weight"):
        step_and_write()


@each_way
def test_the_cache_hits_and_notices_a_write(way, device):
    model, _ = twins(device)
    WAYS[way](model)
    x = torch.randn(4, 64).to(device)
    expected = model.layers(x)
    cache = freezable.cache_outputs(model.layers)
    for _ in range(3):
        assert error(model.layers(x), expected) < 1e-5
    assert cache.hits >= 4
    model.state_dict()[LAYERS[2]].neg_()
    assert error(model.layers(x), expected) > 0.1


def test_the_cache_keeps_outputs_of_int8_and_of_exact_weights_apart():
    model, twin = twins(build=lambda: Net().bfloat16())
    x = torch.randn(4, 64).bfloat16()
    cache = freezable.cache_outputs(model.layers)
    for _ in range(2):
        with compress_frozen(model):
            assert all(error(model.layers(x), twin.layers(x)) > 0 for _ in range(3))
        assert all(torch.equal(model.layers(x), twin.layers(x)) for _ in range(3))
    assert cache.hits >= 32


def test_a_cached_layer_leaves_inside_the_first_call_after_its_freeze():
    model, x = Net(), torch.randn(4, 64)
    offload_frozen(model)
    cache, expected = freezable.cache_outputs(model.layers), model.layers(x).detach()
    for _ in range(2):
        freeze(model)
        hits = cache.hits
        assert all(error(model.layers(x), expected) < 1e-5 for _ in range(4))
        assert cache.hits > hits
        unfreeze(model)


def test_summary_and_the_handle_show_what_is_saved():
    model, _ = twins()
    compressed, offloaded = compress_frozen(model, "layers"), offload_frozen(model, "embed")
    assert repr(compressed) == "<frozen storage: 3 weights compressed to int8, 36,096 bytes saved>"
    assert repr(offloaded) == "<frozen storage: 1 weight offloaded, 24,576 bytes saved>"
    line = "Stored: 3 weights compressed to int8, 1 weight offloaded, 60,672 bytes saved"
    assert line in str(freezable.summary(model))
    offloaded.remove()
    assert stored_names(model) == LAYERS


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("way", "share"), [("int8", 17 / 64), ("bfloat16", 1 / 2), ("offloaded", 0)]
)
def test_measure_counts_what_is_on_the_device(way, share, autocast):
    def cost():
        model = train_only(
            Scaled(nn.Sequential(*(nn.Linear(256, 256, False) for _ in range(8)))), "gain"
        )
        WAYS[way](model)
        with freezable.measure(model) as cost:
            results(model, torch.ones(2, 256), autocast)
        return cost

    real, one = cost(), 256 * 256 * 4
    with FakeTensorMode():
        fake = cost()
    for found in (real, fake):
        assert found.weights == 4 + 8 * one * share
        assert found.peak < found.weights + 1.6 * one
        assert found.forward_flops == 8 * 2 * 2 * 256 * 256


def test_a_rotation_can_be_measured_under_fake_tensors():
    with FakeTensorMode():
        model = freeze(Net())
        compress_frozen(model)
        optimizer = torch.optim.AdamW(model.parameters())
        rotation = freezable.Rotation("layers", every=1, order="ascending")
        for step in range(2):
            rotation.apply(model, step, optimizer)
            with freezable.measure(model, optimizer) as cost:
                model(tokens()).sum().backward()
                optimizer.step()
    assert stored_names(model) == ["embed.weight", LAYERS[0], LAYERS[2]]
    assert cost.weights == 4 * (4 * 64 + 64 * 64) + (96 + 2 * 64) * 68


def test_what_cannot_or_need_not_leave_stays():
    class Own(nn.Parameter):
        pass

    model = nn.Module()
    model.rnn, model.small, model.large = nn.GRU(64, 64), nn.Linear(8, 8), nn.Linear(64, 64)
    model.codes = nn.Parameter(torch.ones(64, 64, dtype=torch.int8), requires_grad=False)
    model.own, model.gaps = Own(torch.ones(64, 64)), nn.Parameter(torch.ones(64, 128)[:, ::2])
    model.first = nn.Parameter(torch.ones(64, 64))
    model.alias = nn.Parameter(model.first.data)
    compress_frozen(freeze(model))
    assert stored_names(model) == ["large.weight"]


def test_half_precision_copies_leave_embeddings_alone():
    model, _ = twins()
    compress_frozen(model, dtype=torch.float16)
    assert stored_names(model) == LAYERS


def test_lazy_and_meta_weights_leave_once_they_have_values():
    lazy = freeze(nn.LazyLinear(64))
    compress_frozen(lazy)
    lazy(torch.ones(64))
    lazy(torch.ones(64))
    meta = freeze(nn.Linear(64, 64, device="meta"))
    compress_frozen(meta)
    meta.load_state_dict(copy.deepcopy(lazy.state_dict()), assign=True)
    assert torch.equal(meta(torch.ones(64)), lazy(torch.ones(64)))
    assert stored_names(lazy) == stored_names(meta) == ["weight"]


def test_a_model_from_inference_mode_is_stored_and_comes_back():
    with torch.inference_mode():
        model, twin = twins()
    with offload_frozen(model), torch.inference_mode():
        assert torch.equal(model(tokens()), twin(tokens()))
    assert_same_values(model, twin)


def test_weights_that_leave_during_validation_can_train_later():
    model = Net()
    compress_frozen(model)
    with torch.inference_mode():
        freeze(model)(tokens())
        unfreeze(model, "embed")
    unfreeze(model)(tokens()).sum().backward()
    assert all(param.grad is not None for param in model.parameters())


def test_functional_call_leaves_its_parameters_alone():
    model, twin = twins()
    compress_frozen(model)
    output = torch.func.functional_call(model, dict(twin.named_parameters()), tokens())
    assert torch.equal(output, twin(tokens()))
    assert stored_names(twin) == []


def test_bad_calls_are_refused_and_change_nothing():
    model, _ = twins()
    with pytest.raises(FreezableError, match="not torch.uint8"):
        compress_frozen(model, dtype=torch.uint8)
    with pytest.raises(TypeError, match="dtype"):
        compress_frozen(model, dtype="int8")
    with pytest.raises(TypeError, match="path"):
        offload_frozen(model, path=3)
    with pytest.raises(FreezableError, match="matches nothing"):
        offload_frozen(model, "layer")
    with pytest.raises(FreezableError, match="float32 model"):
        compress_frozen(Net().half(), dtype=torch.bfloat16)
    flat = freezable.flatten_params(unfreeze(model))
    with pytest.raises(FreezableError, match="flat vector"):
        compress_frozen(model)
    assert len(flat) == freezable.num_trainable(model)
    assert "forward" not in vars(model)


def test_a_second_call_gives_the_same_handle_or_is_refused():
    model, _ = twins()
    handle = compress_frozen(model)
    assert compress_frozen(model) is handle
    with pytest.raises(FreezableError, match="An earlier call"):
        offload_frozen(model.layers)
    handle.remove()
    offload_frozen(model.layers)
    handle.remove()
    assert stored_names(model) == LAYERS


def test_compiling_is_refused():
    model, twin = twins()
    with compress_frozen(model), pytest.raises(FreezableError, match="cannot be compiled"):
        torch.compile(model, backend="eager")(tokens())
    assert torch.equal(torch.compile(model, backend="eager")(tokens()), twin(tokens()))


@pytest.mark.parametrize("tracer", [torch.export.export, torch.jit.trace, torch.jit.script])
def test_exporting_is_refused(tracer):
    layer = freeze(nn.Linear(64, 64))
    compress_frozen(layer)
    inputs = [] if tracer is torch.jit.script else [(torch.ones(64),)]
    options = {"strict": False} if tracer is torch.export.export else {}
    with pytest.raises(FreezableError, match="cannot be compiled or exported"):
        tracer(layer, *inputs, **options)


def files_under(folder):
    """The files that this process has mapped."""
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if folder in line]


@on_linux
def test_the_files_have_no_names_and_go_with_the_handle_or_the_model(tmp_path):
    folder, descriptors = str(tmp_path / "new"), len(os.listdir("/proc/self/fd"))
    model, _ = twins()
    with offload_frozen(model, path=folder):
        assert len(files_under(folder)) == 4
        assert os.listdir(folder) == []
        assert len(os.listdir("/proc/self/fd")) <= descriptors
        unfreeze(model, "embed")
        assert len(files_under(folder)) == 3
    assert files_under(folder) == []
    handle = offload_frozen(model, path=folder)
    del model
    gc.collect()
    assert files_under(folder) == []
    handle.remove()


@pytest.fixture
def small_disk():
    """No file can grow past 20,000 bytes inside the block. A layer fits, and the table does not."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class Limit:
        def __enter__(self):
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))

        def __exit__(self, *exception):
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    return Limit()


def test_a_full_disk_raises_and_leaves_the_model_whole(small_disk):
    model = freeze(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 96)))
    twin, x = copy.deepcopy(model), torch.ones(64)
    with pytest.raises(OSError, match="path=") as caught, small_disk:
        compress_frozen(model)
    assert caught.value.errno == errno.EFBIG
    assert stored_names(model) == []
    assert "forward" not in vars(model)

    offload_frozen(unfreeze(model))
    with pytest.raises(OSError, match="path="), small_disk:
        freeze(model)(x)
    assert torch.equal(model(x), twin(x))
    with pytest.raises(OSError, match="path="), small_disk:
        model[1].weight.data = torch.zeros(96, 64)
    assert_same_values(model, twin)


@on_linux
@pytest.mark.slow
def test_the_process_gives_up_the_memory():
    output = run_script("""
        import ctypes

        def resident():
            getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # glibc keeps what has been freed
            return int(open("/proc/self/statm").read().split()[1]) * 4096 / 2**20

        def step(model):
            model(torch.ones(2, 3072, requires_grad=True)).sum().backward()

        first = freezable.freeze(torch.nn.Linear(3072, 8))
        with freezable.offload_frozen(first):
            step(first)  # for which torch imports 40 MiB of its own modules
        for store in (freezable.offload_frozen, freezable.compress_frozen):
            start = resident()
            model = torch.nn.Sequential(*(torch.nn.Linear(3072, 3072) for _ in range(6)))
            store(freezable.freeze(model))
            step(model)
            print((resident() - start) / 216)
            del model
    """)
    offloaded, compressed = map(float, output.split())
    assert offloaded < 0.15
    assert compressed < 0.4
