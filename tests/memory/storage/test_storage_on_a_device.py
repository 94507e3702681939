"""What a second device holds, fetches and waits for, under compress_frozen and offload_frozen."""

import copy
import gc
import io

import pytest
import torch
from support.device_counts import counting, live_bytes
from support.stored import WAYS, Net, assert_same_values, error, stored_names, tokens

import freezable

WIDTH, DEPTH = 256, 8
#: The bytes of a layer's weight, and the share of that which each way keeps on the device.
ONE = WIDTH * WIDTH * 4
SHARES = {"int8": 17 / 64, "bfloat16": 1 / 2, "offloaded": 0}
each_way = pytest.mark.parametrize("way", WAYS)


def frozen_net():
    return freezable.train_only(Net(WIDTH, DEPTH), "gain")


def empty_start():
    gc.collect()
    return live_bytes()


def step(model, ids, autocast=False):
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=autocast):
        output = model(ids)
    output.float().square().sum().backward()
    return output


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("in_files", [False, True])
@each_way
def test_a_model_that_is_prepared_and_then_moved_gives_the_plain_results(
    way, in_files, autocast, accelerator, tmp_path
):
    model = frozen_net()
    twin, params = copy.deepcopy(model).to(accelerator), list(model.parameters())
    WAYS[way](model, path=tmp_path if in_files else None)
    model.to(accelerator)
    assert all(new is old for new, old in zip(model.parameters(), params))
    errors = [
        error(*(step(one, tokens(accelerator), autocast) for one in (model, twin))),
        error(model.gain.grad, twin.gain.grad),
    ]
    assert max(errors) < 0.05 if way == "int8" else max(errors) == 0
    assert_same_values(model, twin)
    assert_same_values(copy.deepcopy(model), twin)
    assert_same_values(model.cpu(), twin.cpu())
    assert len(stored_names(model)) >= DEPTH


@pytest.mark.parametrize("autocast", [False, True])
@each_way
def test_the_device_holds_the_small_copies_and_about_one_weight(way, autocast, simulated):
    model, start = freezable.unfreeze(frozen_net()), empty_start()
    WAYS[way](model)
    freezable.train_only(model, "gain")
    small = (DEPTH * SHARES[way] + 0.5) * ONE  # with the table and the biases
    with counting() as moving:
        model.to(simulated)
    assert live_bytes() - start < small
    assert moving.peak_bytes - start < small + 4.1 * ONE  # a weight, and the chunks made from it
    with counting() as counts:
        step(model, tokens(simulated), autocast)
    assert counts.peak_bytes - start < small + 2 * ONE
    with counting() as counts:
        torch.save(model.state_dict(), file := io.BytesIO())
        file.seek(0)
        model.load_state_dict(torch.load(file))
    assert counts.peak_bytes - start < small + 0.5 * ONE


@each_way
def test_an_ordinary_step_waits_only_for_an_offloaded_embedding(way, simulated):
    model, ids = frozen_net().to(simulated), tokens(simulated)
    WAYS[way](model)
    model.state_dict()
    step(model, ids, autocast=True)
    with counting() as counts:
        step(model, ids, autocast=True)
    assert len(counts.waits) == (way == "offloaded")
    table, rows = 96 * WIDTH * 4, ids.numel() * WIDTH * 4
    fetched = 2 * (DEPTH * ONE + table) + rows if way == "offloaded" else 0
    assert counts.bytes_to_device == fetched


def test_offloaded_weights_lie_in_pinned_memory(accelerator):
    model = frozen_net().to(accelerator)
    freezable.offload_frozen(model)
    assert model.embed.weight.device.type == accelerator
    assert model.state_dict()["embed.weight"].is_pinned() or accelerator == "mps"


@pytest.mark.parametrize("way", ["int8", "offloaded"])
def test_an_embedding_expands_only_its_rows(way, simulated):
    table, ids = freezable.freeze(torch.nn.Embedding(4096, 128).to(simulated)), tokens(simulated)
    expected = table(ids)
    WAYS[way](table)
    start = empty_start()
    with counting() as counts:
        found = table(ids)
    assert counts.peak_bytes - start < 4 * expected.nbytes
    assert error(found, expected) < 0.01


def test_the_first_turn_of_a_rotation_brings_back_only_its_own_layer(simulated):
    model = freezable.freeze(Net(WIDTH, DEPTH).to(simulated))
    freezable.offload_frozen(model)
    optimizer, start = torch.optim.AdamW(model.parameters()), empty_start()
    with counting() as counts:
        freezable.Rotation("layers", every=1).apply(model, 0, optimizer)
    assert counts.peak_bytes - start < 1.1 * ONE


@each_way
def test_measure_counts_the_small_copies_and_not_the_host(way, accelerator):
    model = frozen_net().to(accelerator)
    WAYS[way](model, "layers")
    with freezable.measure(model) as cost:
        step(model, tokens(accelerator))
    assert cost.weights == DEPTH * ONE * SHARES[way] + (96 + DEPTH + 1) * WIDTH * 4
    assert cost.peak < cost.weights + 1.5 * ONE
