import abc
import inspect
import subprocess
import sys
import textwrap
from typing import Generic, TypeVar

import pytest
import torch
from support.models import Net, both_kinds, container, trainable
from torch import nn

import freezable
from freezable import FreezableError, FreezableModule, FreezableWarning
from freezable._core.record import record_of

T = TypeVar("T")


def test_the_class_adds_eight_public_names_and_each_is_a_function():
    added = {name for name in set(dir(FreezableModule)) - set(dir(nn.Module)) if name[0] != "_"}
    assert len(added) == 8
    assert added <= set(freezable.__all__)


def test_the_hook_runs_after_the_outermost_init():
    class Outer(Net):
        def __init__(self):
            super().__init__(tied=True)
            self.late = nn.PReLU()
            assert record_of(self.late.weight) is None

    model = Outer()
    assert record_of(model.late.weight) is not None
    maps = [vars(part.fc)["_freezable_grad_map"] for part in (model.encoder, model.head)]
    assert maps[0].records["weight"] is maps[1].records["weight"]


def test_a_freeze_in_init_is_kept():
    class Student(Net):
        def __init__(self):
            super().__init__()
            self.freeze("encoder")

    assert Student().num_trainable == 20
    assert Student().unfreeze().num_frozen == 0


@both_kinds
def test_grad_map(build):
    model = build(tied=True)
    model.scale = nn.Parameter(torch.ones(1))
    model.head.fc.weight.requires_grad_(False)
    expected = {
        "": {"scale": True},
        "encoder.fc": {"weight": False, "bias": True},
        "encoder.norm": {"weight": True, "bias": True},
        "head.fc": {"weight": False, "bias": True},
    }
    assert freezable.grad_map(model) == freezable.grad_map(freezable.freeze(model)) == expected


def test_counts_are_live_and_count_a_tie_once():
    model = Net(tied=True)
    assert (model.num_trainable, model.num_frozen) == (32, 0)
    model.head.requires_grad_(False)
    assert (model.num_trainable, model.num_frozen) == (12, 20)


def test_lazy_parameters():
    model = freezable.freeze(container(lazy=nn.LazyBatchNorm1d(), fc=nn.Linear(1, 1)))
    with pytest.warns(FreezableWarning, match="'lazy.weight', 'lazy.bias' are lazy") as caught:
        assert freezable.num_frozen(model) == 2
    assert caught[0].filename == __file__
    model.train().lazy(torch.randn(3, 5))
    assert (freezable.num_frozen(model), model.lazy.training) == (12, False)
    assert freezable.num_trainable(freezable.unfreeze(model)) == 12
    assert trainable(freezable.unfreeze(nn.LazyLinear(1), False)) == {"weight", "bias"}


def test_a_base_that_hides_our_methods_is_refused():
    class Other(nn.Module):
        def freeze(self):
            pass

    with pytest.raises(
        FreezableError, match=r"Other.freeze hides.*Wrong\(FreezableModule, Other\)"
    ):

        class Wrong(Other, FreezableModule):
            pass

    class Right(FreezableModule, Other):
        def freeze(self, *include):
            return super().freeze(*include, eval=False)

    class Child(Right):
        pass

    assert Child().freeze().training


def test_mixing_with_abc_generic_and_sequential():
    class Base(FreezableModule, abc.ABC, Generic[T]):
        @abc.abstractmethod
        def forward(self, x): ...

    class Stack(nn.Sequential, Base[int]):
        pass

    with pytest.raises(TypeError, match="abstract"):
        Base()
    assert Stack(nn.PReLU(), nn.PReLU(), nn.PReLU()).freeze("0")[:2].num_trainable == 1


def test_the_constructor_stays_visible():
    class Sized(FreezableModule):
        def __init__(self, size: int, cls=None, *, device=None):
            super().__init__()
            self.fc = nn.Linear(size, size, device=device)

    assert str(inspect.signature(Sized)) == "(size: int, cls=None, *, device=None)"
    assert nn.utils.skip_init(Sized, 2).freeze().num_frozen == 6
    assert Sized(1, cls="a keyword like any other").num_trainable == 2


def test_a_forgotten_super_init():
    class Forgetful(FreezableModule):
        def __init__(self):
            pass

    with pytest.raises(TypeError, match=r"Forgetful.__init__\(\) must call super"):
        Forgetful()


def test_the_core_needs_no_extras_and_importing_it_leaves_torch_alone(tmp_path):
    script = """
        import sys
        sys.modules.update(numpy=None, safetensors=None)  # importing them now fails
        import torch
        from torch.optim.optimizer import _global_optimizer_pre_hooks as step_hooks

        def state():
            hooks = torch.nn.modules.module._global_module_registration_hooks
            loaded = {name for name in sys.modules if name.startswith("torch")}
            return dict(vars(torch.nn.Module)), len(hooks), len(step_hooks), loaded

        before = state()
        import freezable
        assert state() == before

        model = freezable.freeze(torch.nn.Linear(2, 2), "bias")
        base = freezable.fingerprint(model)
        optimizer = torch.optim.SGD([freezable.flatten_params(model)], lr=0.1)
        with freezable.verify(model, optimizer):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        torch.save(freezable.changed_state_dict(model, base), "changes.pt")
        print(freezable.load_weights(model, "changes.pt", allow_missing="*").loaded_keys)
        with open("weights", "wb") as file:
            file.write(bytes([2, 0, 0, 0, 0, 0, 0, 0]) + b"{}")
        try:
            freezable.load_weights(model, "weights")
        except freezable.FreezableError as error:
            print(error)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.startswith("['weight']\nCannot read 'weights'."), result.stderr
    assert "safetensors" in result.stdout.partition("ModuleNotFoundError")[2]


def test_the_counting_functions_take_selectors(model):
    model.freeze("*.fc.weight")
    assert freezable.num_trainable(model, "encoder", exclude=nn.BatchNorm1d) == 4
    assert freezable.num_frozen(model, "head") == 16
    with pytest.raises(FreezableError, match="Did you mean 'head'"):
        freezable.num_trainable(model, "Head")
