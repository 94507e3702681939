"""The flat parameter's memory and gradient. Optimizers are in `test_flat_training.py`."""

import copy
import io
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
from support.models import (
    HEAD,
    Net,
    assert_equal,
    backward,
    both_kinds,
    container,
    needs_cuda,
    no_collector,
    refused,
    swapping_tensors,
    trainable,
    weights,
)
from support.scripts import run_script
from torch import nn
from torch.nn.utils import prune, vector_to_parameters

from freezable import FlatParameter, FreezableError, FreezableWarning, flatten_params, select
from freezable._torch.tree import Tree
from freezable._training.flat.flatten import warn_of_slow_kernels
from freezable._training.flat.layout import lay_out


def concatenated(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def test_flattening_changes_nothing_but_the_memory():
    model = Net(tied=True)
    model.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    before = weights(model), [(id(p), p.stride()) for p in model.parameters()]
    flat = model.flatten_params()
    assert_equal(weights(model), before[0])
    assert [(id(p), p.stride()) for p in model.parameters()] == before[1]
    assert isinstance(flat, FlatParameter)
    assert isinstance(flat, nn.Parameter)
    assert (flat.shape, flat.is_contiguous()) == ((model.num_trainable,), True)
    assert_equal(flat.named_views(), dict(model.named_parameters()))


def test_writes_show_on_both_sides(model):
    flat = model.flatten_params()
    with torch.no_grad():
        flat.copy_(torch.arange(48))
        model.head.fc.bias.neg_()
    assert concatenated(model.parameters()).tolist() == [*range(44), -44, -45, -46, -47]
    assert flat.tolist()[-1] == -47


@pytest.mark.parametrize(
    "assign",
    [lambda v, flat: setattr(flat, "data", v), lambda v, flat: vector_to_parameters(v, [flat])],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_assignment_copies_the_values_in(model, assign, dtype):
    flat = model.flatten_params()
    assign(torch.arange(48, dtype=dtype), flat)
    flat.data -= 1
    flat.grad = torch.ones(48)
    torch.optim.SGD([flat], lr=1).step()
    assert concatenated(model.parameters()).tolist() == list(range(-2, 46))


def test_an_assignment_that_does_not_fit(model):
    flat = model.flatten_params()
    with refused(model, r"values of shape \(48,\), not \(1,\)"):
        flat.data = torch.ones(1)
    with refused(model, "`data` must be Tensor, not float", TypeError):
        flat.data = 1.0
    twin = copy.deepcopy(flat)
    twin.data = torch.ones(1)
    assert twin.tolist() == [1]


def test_the_flag_of_the_vector_leaves_freezes_alone(model):
    flat = model.flatten_params()
    model.freeze("encoder.fc")
    assert trainable(model) > HEAD
    flat.requires_grad_(False).requires_grad_(False)
    assert not trainable(model.freeze("encoder.norm"))
    flat.requires_grad = True
    assert trainable(model) == HEAD
    assert model.unfreeze().num_frozen == 0


def test_a_dropped_vector_switches_its_parameters_on_again():
    layer = nn.Linear(2, 2)
    flatten_params(nn.Sequential(layer)).requires_grad_(False)
    assert trainable(layer) == {"weight", "bias"}


@both_kinds
def test_the_flag_of_the_vector_survives_a_load_that_swaps_tensors(build):
    model = build()
    flat, everything = flatten_params(model), trainable(model)
    for flag, expected in [(False, set()), (True, everything)]:
        with swapping_tensors():
            model.load_state_dict(build().state_dict())
        flat.requires_grad = flag
        assert trainable(model) == expected


def flatten_as_on_a_gpu(model, exclude=(), align=None):
    params = select(model, exclude=exclude)
    warn_of_slow_kernels(Tree(model), list(params.values()), lay_out(params, align))


def flatten_on_a_gpu(model, **options):
    flatten_params(model.cuda(), **options)


on_a_gpu = pytest.mark.parametrize(
    "flatten", [flatten_as_on_a_gpu, pytest.param(flatten_on_a_gpu, marks=needs_cuda)]
)


@on_a_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_misaligned_half_precision_warns(flatten, dtype):
    model = container(act=nn.PReLU(), fc=nn.Linear(8, 8), conv=nn.Conv2d(8, 8, 3))
    flatten(model)
    flatten_params(copy.deepcopy(model).to("cpu", dtype))
    with pytest.warns(FreezableWarning, match="^'fc.weight', 'conv.weight' would lie.*align=256"):
        flatten(model.to(dtype))
    flatten(model, align=256)
    flatten(model, exclude="act")


@on_a_gpu
def test_an_rnn_warns_once(flatten):
    model = container(rnn=nn.LSTM(4, 4, 2), fc=nn.Linear(4, 4))
    flatten(model, exclude=nn.RNNBase)
    with pytest.warns(FreezableWarning, match="'rnn.weight_ih_l0'.*exclude=nn.RNNBase") as caught:
        flatten(model)
    assert len(caught) == 1


@needs_cuda
def test_an_excluded_rnn_stays_on_the_fast_path():
    model = container(rnn=nn.LSTM(4, 4, 2), fc=nn.Linear(4, 4)).cuda()
    flatten_params(model, exclude=nn.RNNBase)
    model.rnn(torch.ones(2, 1, 4).cuda())  # off it, torch warns
    assert len({p.untyped_storage().data_ptr() for p in model.rnn.parameters()}) == 1


@pytest.mark.parametrize("align", [1, 64, 4096])
def test_alignment(model, align):
    flat = model.flatten_params(align=align)
    assert all(p.data_ptr() % align == 0 for p in model.parameters())
    assert_equal(flat.named_views(), dict(model.named_parameters()))
    assert flat.count_nonzero() == sum(p.count_nonzero() for p in model.parameters())


def test_frozen_parameters_are_left_out_by_default(model):
    model.freeze("encoder")
    assert set(model.flatten_params().named_views()) == HEAD
    assert model.flatten_params(trainable_only=False).numel() == 48


def test_the_same_arguments_return_the_same_tensor(model):
    flat = model.flatten_params()
    assert model.freeze("head").flatten_params() is flat
    assert model.double().flatten_params().dtype == torch.float64


def test_disjoint_selections_are_independent(model):
    flats = [model.flatten_params("head"), model.flatten_params(exclude="head")]
    optimizer = torch.optim.SGD([{"params": flats[0], "lr": 0.0}, {"params": flats[1]}], lr=0.1)
    before = [flat.clone() for flat in flats]
    backward(model)
    optimizer.step()
    assert [torch.equal(*pair) for pair in zip(flats, before)] == [True, False]
    assert model.flatten_params("head") is flats[0]


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(1, 1).double(), "float32 on cpu: 'fc.weight'.*float64.*each kind"),
        (lambda: nn.Linear(1, 1, device="meta"), "'odd.weight', 'odd.bias': meta.*to_empty"),
        (lambda: nn.LazyLinear(1), "lazy.*Run one forward pass"),
        (lambda: nn.Parameter(torch.eye(2).to_sparse()), "'odd': sparse, integer"),
        (lambda: nn.Parameter(torch.ones(1).long(), False), "'odd': sparse, integer"),
        (lambda: nn.Parameter(torch.ones(1).as_subclass(Subclass)), "tensor subclasses"),
    ],
)
def test_parameters_that_cannot_be_flattened(make, message):
    model = container(fc=nn.Linear(1, 1), odd=make())
    pointer = model.fc.weight.data_ptr()
    with pytest.raises(FreezableError, match=message):
        flatten_params(model, trainable_only=False)
    assert model.fc.weight.data_ptr() == pointer


def test_other_refusals(model):
    with refused(model, "the selection has no parameters"):
        model.flatten_params(nn.Dropout)
    with refused(model, "power of two"):
        model.flatten_params(align=48)
    with refused(model, "`align` must be int or None, not bool", TypeError):
        model.flatten_params(align=True)
    model.head.fc.weight = nn.Parameter(model.encoder.fc.weight.detach().t())
    with refused(model, "different parameters over the same memory"):
        model.flatten_params()
    with refused(model.freeze(), "every selected parameter is frozen.*trainable_only=False"):
        model.flatten_params()


def test_partitioned_parameters_are_refused(model):
    weight = model.head.fc.weight = nn.Parameter(torch.empty(0))
    weight.ds_numel, weight.ds_status = 16, SimpleNamespace(name="NOT_AVAILABLE")  # as ZeRO-3 does
    with refused(model, "'head.fc.weight' are partitioned"):
        model.flatten_params()


def test_the_gradient_follows_the_parameters(model):
    flat = model.flatten_params()
    assert flat.grad is None
    backward(model)
    expected = concatenated(p.grad for p in model.parameters())
    assert_equal(flat.grad, expected)
    flat.grad *= 2
    assert_equal(concatenated(p.grad for p in model.parameters()), expected * 2)
    model.freeze("encoder")
    assert_equal(flat.grad[:28], torch.zeros(28))
    del flat.grad
    assert all(p.grad is None for p in model.parameters())


def test_assigning_a_gradient_reaches_the_trainable_parameters(model):
    flat = model.flatten_params()
    model.freeze("encoder")
    flat.grad = torch.arange(48.0)
    assert model.head.fc.bias.grad.tolist() == [44, 45, 46, 47]
    assert model.encoder.fc.bias.grad is None
    with pytest.raises(RuntimeError, match="size"):
        flat.grad = torch.ones(3)
    assert flat.grad[-1] == 47


@pytest.mark.parametrize("width", [4, 256])
@pytest.mark.parametrize(
    "keep",
    [
        lambda model, flat: flat.grad,
        lambda model, flat: flat.grad.detach()[1:],
        lambda model, flat: (flat.grad is not None) and model.weight.grad,
    ],
)
def test_a_gradient_that_was_kept_keeps_its_values(width, keep):
    model = nn.Linear(width, width)
    flat, kept = flatten_params(model), []
    for scale in (1.0, 2.0):
        model.zero_grad()
        (scale * model(torch.ones(width))).sum().backward()
        kept.append(keep(model, flat))
    assert [grad.unique().tolist() for grad in kept] == [[1.0], [2.0]]


@pytest.mark.parametrize("width", [4, 256])
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("whole", [True, False])
def test_assigning_to_the_data_of_a_gradient(width, set_to_none, whole):
    model = nn.Linear(width, width, bias=False)
    flat = flatten_params(model)
    optimizer, target = torch.optim.SGD([flat], lr=1), flat if whole else model.weight
    flat.detach().zero_()
    for size in (1.0, 2.0, 8.0, 3.0):
        optimizer.zero_grad(set_to_none)
        model(torch.full((width,), size)).sum().backward()
        target.grad.data = target.grad.data.clamp(max=4)
        optimizer.step()
    assert flat.unique().tolist() == [-10]


def test_the_vector_cannot_become_a_parameter_of_its_own_model(model):
    with refused(model, "attribute 'flat'.*counted, clipped and saved twice"):
        model.flat = model.flatten_params()
    assert len(nn.ParameterList([model.flatten_params()])) == 1


def test_a_large_parameter_that_left_the_buffer_trains_on():
    model = nn.Linear(256, 256)
    flat = flatten_params(model)
    model.double()(torch.ones(256).double()).sum().backward()
    assert (model.weight.grad.dtype, flat.dtype) == (torch.float64, torch.float32)


def test_a_hessian_vector_product(model):
    flat, x = model.eval().double().flatten_params(align=64), torch.randn(5, 4).double()

    def loss(vector):
        return torch.func.functional_call(model, flat.named_views(vector), x).square().sum()

    direction, gradient = torch.randn_like(flat), torch.func.grad(loss)
    _, product = torch.func.jvp(gradient, (flat.detach(),), (direction,))
    ends = [gradient(flat.detach() + step * direction) for step in (1e-6, -1e-6)]
    torch.testing.assert_close(product, (ends[0] - ends[1]) / 2e-6, rtol=1e-5, atol=1e-5)
    with pytest.raises(FreezableError, match=r"needs a vector of shape \(64,\), not \(3,\)"):
        flat.named_views(torch.ones(3))


@pytest.mark.parametrize("size", [5, 4096 * 3, 20_000_003])
def test_the_clipping_norm_is_accurate_at_any_size(size):
    flat = flatten_params(nn.ParameterList([torch.zeros(size)]))
    assert flat.clip_grad_norm_(1.0) == 0
    flat.grad = torch.rand(size) + 1
    exact = flat.grad.double().norm().item()
    assert flat.clip_grad_norm_(1e9).item() == pytest.approx(exact, rel=1e-6)
    assert flat.clip_grad_norm_(0.5).item() == pytest.approx(exact, rel=1e-6)
    assert flat.grad.double().norm().item() == pytest.approx(0.5, rel=1e-5)
    with pytest.raises(FreezableError, match="zero or more"):
        flat.clip_grad_norm_(-1)


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def test_torch_save_stores_the_usual_size():
    model = nn.Sequential(nn.Linear(300, 300), nn.Linear(1, 1))
    sizes = [len(saved(part.state_dict())) for part in (model, model[1])]
    flat = flatten_params(model)
    assert [len(saved(part.state_dict())) for part in (model, model[1])] == sizes
    assert len(saved(model)) < sizes[0] * 1.02
    assert_equal(torch.load(io.BytesIO(saved(flat)), weights_only=True), flat)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: torch.load(io.BytesIO(saved(m)), weights_only=False)]
)
def test_a_copy_is_an_ordinary_model(model, clone):
    flat, before = model.flatten_params(), weights(model)
    twin = clone(model)
    flat.detach().zero_()
    assert_equal(weights(twin), before)
    assert twin.flatten_params().data_ptr() != flat.data_ptr()


def test_a_dropped_model_is_freed():
    with no_collector():
        model = nn.Linear(256, 256)
        flat = flatten_params(model)
        model(torch.ones(256)).sum().backward()
        references = list(map(weakref.ref, (model, flat, model.weight, flat.grad)))
        del model, flat
        assert [reference() for reference in references] == [None] * 4


def test_nothing_leaves_dangling_memory():
    run_script("""
        actions = [
            "flat.share_memory_()", "model.share_memory()", "flat.data.resize_(1 << 22)",
            "flat.untyped_storage().resize_(0)", "model.weight.data.resize_(1 << 22)",
            "model.weight.untyped_storage().resize_(0)", "flat.grad.resize_(1 << 22)",
            "flat.grad.share_memory_()", "del model", "del flat", "del model, flat",
            "copy.deepcopy(flat)", "copy.copy(flat)", "flat.data = torch.ones(1)",
            "flat.detach().set_()",
        ]
        for action in actions:
            model = torch.nn.Linear(600, 600)
            flat, weight = freezable.flatten_params(model), model.weight.detach()
            vector, expected = flat.detach(), weight.clone()
            model(torch.ones(600)).sum().backward()
            with contextlib.suppress(RuntimeError, freezable.FreezableError):
                exec(action)
            model = flat = None
            gc.collect()
            junk = [torch.ones(360600) for _ in range(4)]
            assert torch.equal(weight, expected), action
            assert torch.equal(vector[:360000], expected.flatten()), action
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_flattening_needs_one_tensor_of_extra_memory():
    extra = run_script("""
        def peak():
            status = open("/proc/self/status").read()
            return int(status.split("VmHWM:")[1].split()[0]) / 1024

        freezable.flatten_params(torch.nn.Linear(1, 1))  # so that imports do not count
        model = torch.nn.ParameterList(torch.ones(10 << 20) for _ in range(8))  # 40 MiB each
        before = peak()
        flat = freezable.flatten_params(model)
        assert flat.grad is None
        print(peak() - before)
    """)
    assert float(extra) < 50


def test_layers_outlive_the_container_that_they_were_flattened_in():
    layer = nn.Linear(2, 2)
    optimizer = torch.optim.SGD([flatten_params(nn.Sequential(layer))], lr=1.0)
    prune.identity(layer, "weight")
    expected = layer.weight_orig.detach() - 1
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    assert_equal(layer.weight_orig.detach(), expected)


@pytest.mark.parametrize("width", [4, 256])
def test_the_gradient_buffer_is_reused_when_nobody_keeps_it(width):
    model = nn.Linear(width, width)
    flat, storages = flatten_params(model), []
    optimizer = torch.optim.Adam([flat])
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.ones(width)).sum().backward()
        optimizer.step()
        storages.append(weakref.ref(flat.grad.untyped_storage()))
    assert all(storage() is not None for storage in storages)


def test_assigned_zeros_reach_large_and_small_parameters_alike():
    layer = nn.Linear(256, 256)  # the weight is large enough to be copied during backward
    flat = flatten_params(layer)
    layer(torch.ones(256)).sum().backward()
    flat.grad = torch.zeros_like(flat)
    assert torch.equal(layer.weight.grad, torch.zeros(256, 256))
    assert torch.equal(layer.bias.grad, torch.zeros(256))
