import copy

import pytest
import torch
from support.models import Doubling, Net, backward, observe, weights
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import freezable

pytestmark = pytest.mark.filterwarnings(
    "ignore:While compiling, we found certain side effects", "ignore:Skipping serialization of"
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(model, x):
    return torch.compile(model, fullgraph=True, backend="aot_eager")


def exported(model, x):
    return torch.export.export(model, (x,), strict=False).module()


def exported_strictly(model, x):
    return torch.export.export(model, (x,), strict=True).module()


@pytest.mark.parametrize("frozen", [(), "encoder", "*"])
@pytest.mark.parametrize(
    "convert",
    [
        compiled,
        exported,
        exported_strictly,
        lambda model, x: torch.jit.script(model),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.fx.symbolic_trace(model),
    ],
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_subclass_converts(convert, frozen):
    model, x = Net(), torch.randn(6, 4)
    model.encoder.drop.p, model.encoder.norm = 0.0, nn.LayerNorm(4)
    torch.testing.assert_close(convert(model.freeze(frozen), x)(x), model(x))


class Distil(freezable.FreezableModule):
    def __init__(self, block):
        super().__init__()
        self.student, self.teacher, self.block = nn.Linear(4, 4), Net(), block
        self.teacher.encoder.drop.p = 0.0

    def forward(self, x):
        hidden = self.student(x)
        with self.block(self):
            target = self.teacher(hidden)
        return target + self.teacher.head(hidden)  # the head gets a gradient from outside the block


def gradients(model, run, x):
    backward(run, x)
    return {name: p.grad for name, p in model.named_parameters()}


def whole_teacher(m):
    return m.teacher.as_frozen()


def by_name(m):
    return m.teacher.as_frozen("encoder", "*.bias", eval=False)


def by_class_and_object(m):
    return m.as_frozen(nn.BatchNorm1d, m.teacher.head, exclude=[m.teacher.head.fc.bias])


def several(m):
    return freezable.as_frozen([m.teacher.encoder, m.teacher.head])


def by_slice(m):
    return m.as_frozen(m.parts[:1], exclude=m.parts[1:])


def beside_a_lasting_freeze(m):
    return m.as_frozen("*.bias")


def inductor(model, x):
    return torch.compile(model, fullgraph=True)


@pytest.mark.parametrize(
    ("convert", "block"),
    [
        *(
            (convert, block)
            for convert in (compiled, exported, exported_strictly)
            for block in (whole_teacher, by_name, by_class_and_object, several)
        ),
        pytest.param(inductor, whole_teacher, marks=pytest.mark.slow),
        (compiled, by_slice),
        (compiled, beside_a_lasting_freeze),
    ],
)
def test_a_block_inside_forward_gives_eagers_gradients(convert, block):
    model, x = Distil(block), torch.randn(6, 4)
    if block is by_slice:
        model.parts = nn.Sequential(*model.teacher.children())
    if block is beside_a_lasting_freeze:
        model.freeze("*.norm.weight")
    twin, before = copy.deepcopy(model), observe(model)
    converted = convert(model, x)
    owner = model if convert in (compiled, inductor) else converted
    torch.testing.assert_close(gradients(owner, converted, x), gradients(twin, twin, x))
    torch.testing.assert_close(*(m.teacher.encoder.norm.running_mean for m in (owner, twin)))
    assert observe(model) == before


@pytest.mark.parametrize(
    ("selector", "message"),
    [("Teacher", "mean 'teacher'"), (nn.Conv1d, "Conv1d matches nothing. The classes")],
)
def test_a_bad_selector_inside_a_traced_forward(selector, message):
    with pytest.raises(freezable.FreezableError, match=message):
        exported(Distil(lambda m: m.as_frozen(selector)), torch.randn(6, 4))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch's own, at any graph break
def test_a_graph_break_inside_a_block():
    model, x = Distil(whole_teacher), torch.randn(6, 4)
    model.teacher.head.register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
    twin = copy.deepcopy(model)
    run = torch.compile(model, backend="aot_eager")
    for _ in range(2):
        torch.testing.assert_close(gradients(model, run, x), gradients(twin, twin, x))
    assert observe(model) == observe(twin)


@pytest.mark.parametrize("base", [nn.Module, freezable.FreezableModule])
@pytest.mark.parametrize("part", ["", "encoder", "encoder.0"])
def test_train_inside_a_compiled_forward_respects_a_freeze(base, part):
    class Stubborn(base):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = nn.Sequential(nn.BatchNorm1d(4)), nn.Linear(4, 4)

        def forward(self, x):
            {"": self, "encoder": self.encoder, "encoder.0": self.encoder[0]}[part].train()
            return self.head(self.encoder(x))

    model, x = freezable.freeze(Stubborn().eval(), "encoder"), torch.randn(6, 4)
    compiled(model, x)(x)
    assert (model.head.training, model.encoder[0].num_batches_tracked) == (part == "", 0)


@pytest.mark.parametrize("block", [whole_teacher, lambda m: m.eval().as_frozen([])])
def test_overrides_are_told_inside_a_compiled_forward(block):
    model, x = Distil(block), torch.randn(6, 4)
    model.teacher.head = Doubling(4, 4)
    twin = copy.deepcopy(model)
    torch.testing.assert_close(compiled(model, x)(x), twin(x))
    assert (observe(model), model.teacher.head.factor) == (observe(twin), twin.teacher.head.factor)


def test_toggling_takes_effect_and_compiles_once_for_each_state(model):
    counter = CompileCounterWithBackend("aot_eager")
    run = torch.compile(model, fullgraph=True, backend=counter)
    for steps in range(6):
        for toggle, frozen in ((run.freeze, True), (run.unfreeze, False)):
            toggle("encoder")
            run.train().zero_grad()
            backward(run)
            assert (model.encoder.fc.weight.grad is None) == frozen
            assert model.encoder.norm.num_batches_tracked == steps + (not frozen)
    assert counter.frame_count == 2


@pytest.mark.filterwarnings("ignore:.*Profiler function")
def test_a_compiled_step_of_a_flat_parameter(model):
    twin = copy.deepcopy(model.eval())
    for module, wrap in ((model, lambda f: torch.compile(f, backend="eager")), (twin, lambda f: f)):
        optimizer = torch.optim.Adam([module.flatten_params()])
        step = wrap(optimizer.step)
        torch.manual_seed(1)
        for stage in ("*", "head", "*"):
            optimizer.zero_grad()
            backward(module.train_only(stage))
            step()
    torch.testing.assert_close(weights(model), weights(twin))


def test_verify_around_a_compiled_step(model):
    run = torch.compile(model.freeze("encoder"), fullgraph=True, backend="aot_eager")
    with (
        pytest.raises(freezable.VerificationError) as caught,
        freezable.verify(run, torch.optim.SGD([model.head.fc.weight])),
    ):
        backward(run)
    assert str(caught.value).count("\n") == 1


@pytest.mark.parametrize("lasting", [False, True])
def test_held_attention_is_finite_when_compiled(lasting):
    attention, x = nn.MultiheadAttention(4, 2, 0.5, batch_first=True), torch.randn(2, 3, 4)
    padding = torch.tensor([[False, False, True], [True, True, True]])

    def attend(x):
        with freezable.as_frozen(attention):
            return attention(x, x, x, key_padding_mask=padding, need_weights=False)[0]

    if lasting:
        freezable.freeze(attention)
    hooks = attention._forward_pre_hooks
    rows = 2 if lasting or torch.__version__ >= "2.14" else 1  # before, a block adds no hooks there
    torch.testing.assert_close(compiled(attend, x)(x)[:rows], attend(x)[:rows])
    assert attention._forward_pre_hooks is hooks
    assert len(attention._forward_pre_hooks) == lasting


@pytest.mark.parametrize("mask_check", [True, False])
def test_a_compiled_frozen_encoder_keeps_its_padded_positions_in_training(mask_check):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, mask_check=mask_check)
    loop = copy.deepcopy(encoder).requires_grad_(False)
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    run = torch.compile(freezable.freeze(encoder).train(), fullgraph=True, backend="eager")
    for _ in range(2):
        output = run(x, src_key_padding_mask=padding)
        torch.testing.assert_close(output, loop(x, src_key_padding_mask=padding))
    assert freezable.unfreeze(encoder).use_nested_tensor


# The compiler itself reads `.grad` of each input, and a layer's input need not be a leaf.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_a_rotation_of_layers_that_are_compiled_singly_needs_few_versions():
    class Layer(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    model = nn.Sequential(*(Layer(4, 4) for _ in range(12)))
    counter = CompileCounterWithBackend("eager")
    for layer in model:
        layer.compile(backend=counter, fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    rotation = freezable.Rotation(list(model), every=1, order="ascending")
    for turn in range(12):
        rotation.apply(model, turn, optimizer)
        model(torch.randn(2, 4)).sum().backward()
        assert [i for i, layer in enumerate(model) if layer.weight.grad is not None] == [turn]
        optimizer.step()
        optimizer.zero_grad()
    assert counter.frame_count == 3  # for a layer below the one that trains, that one, and above it
