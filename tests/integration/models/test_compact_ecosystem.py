"""Compact changes with other libraries' models, quantisers and shards."""

import copy
import re

import pytest
import torch
from support.processes import Scenarios
from support.scripts import run_example
from torch import nn

import freezable
from freezable import FreezableError, changed_state_dict, fingerprint, load_weights

scenario = Scenarios(__file__)


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(10, 32), nn.Linear(32, 32), nn.Linear(32, 2))


def test_new_tokens_against_a_pretrained_folder_in_half_precision(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=20, n_positions=4)
    transformers.GPT2LMHeadModel(config).bfloat16().save_pretrained(tmp_path)

    def build():
        model = transformers.GPT2LMHeadModel.from_pretrained(tmp_path, dtype=torch.float32)
        model.resize_token_embeddings(22, mean_resizing=False)
        return model

    changes = changed_state_dict(model := build(), tmp_path, compact=True)
    assert [tuple(tensor.shape) for tensor in changes.values()][1:] == [(2, 8)]
    load_weights(restored := build(), changes)
    assert fingerprint(restored) == fingerprint(model)


def test_a_quantised_base():
    quantization = pytest.importorskip("torchao.quantization")

    def build(shift=0):
        model = small()
        model[1].weight.data += shift
        quantization.quantize_(model[1], quantization.Int8WeightOnlyConfig())
        return model

    model = build()
    model[0].weight.data[1] += 1
    changes = changed_state_dict(model, build(), compact=True)
    assert list(changes)[1:] == ["0.weight:rows"]
    load_weights(restored := build(), changes)
    assert fingerprint(restored) == fingerprint(model)
    with pytest.raises(FreezableError, match="other values in '1.weight'"):
        load_weights(build(1), changes)


def test_a_flat_vector_and_frozen_entries_take_the_rows():
    model = small()
    model[0].weight.data[1] = 7
    changes = changed_state_dict(model, small(), compact=True)
    flat = freezable.flatten_params(flattened := small())
    load_weights(flattened, changes)
    assert (flat == 7).sum() == 32
    load_weights(frozen := freezable.freeze(small(), "0.weight[:5]"), changes)
    before = frozen[0].weight.detach().clone()
    frozen(torch.arange(10)).sum().backward()
    torch.optim.AdamW(frozen.parameters()).step()
    assert torch.equal(frozen[0].weight[:5], before[:5])
    assert (before[1] == 7).all()


@scenario()
def under_fsdp2():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def sharded(model):
        return fully_shard(copy.deepcopy(model), mesh=init_device_mesh("cpu", (2,)))

    model = small()
    model[0].weight.data[[1, 8]] += 1
    changes = changed_state_dict(sharded(model), sharded(small()), compact=True)
    assert list(changes)[1:] == ["0.weight:rows"]
    for restored in (small(), sharded(small())):
        load_weights(restored, changes)
        assert fingerprint(restored) == fingerprint(model)
    model[1].weight.data[0] += 1  # in the first rank's shard, but both ranks must refuse
    with pytest.raises(FreezableError, match="other values in '1.weight'"):
        load_weights(sharded(model), changes)


@pytest.mark.slow
@pytest.mark.parametrize("name", scenario.names)
def test_on_two_ranks(name):
    scenario.check(name)


@pytest.mark.slow
def test_the_benchmark_runs():
    output = run_example("benchmarks/checkpoints.py", "tiny")
    assert float(re.search(r"with the check of the base +([\d.]+) KB", output)[1]) < 5
    assert float(re.search(r"share of the full one +([\d.]+)%", output)[1]) < 2
    assert len(re.findall(r"against the bytes of what trained +1\.\d+x", output)) == 2


if __name__ == "__main__":
    scenario.main()
