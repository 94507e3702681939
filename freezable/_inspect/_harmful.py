"""The check for a hold that does more than silence noise, in a class that has no row."""

import contextlib
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import was_warned
from .._hooks._forward import add_hooks
from .._hooks._handle import Handle
from .._model._random import keeping_random_states
from .._modes import NAMED_IN_EVAL, frozen_from, how_to_spare, is_judged, known
from .._state._hold import hold_of
from .._torch._collectives import refusing_collectives
from ._checks import Check
from ._code import reads_mode
from ._duplicate import MAX_BYTES, reachable_tensors
from ._rerun import Call, Rerun
from ._snapshot import Snapshot
from ._surroundings import keeping_surroundings

_HALF = (torch.float16, torch.bfloat16)


class HarmfulHold(Check):
    warns = True
    message = (
        "Holding {} in eval mode changes the outputs or the gradients, beyond noise and "
        "statistics, so the step may lack a loss or a gradient. {} If eval mode is what you want, "
        "name the module in eval=."
    )

    def watch(self, handle: Handle) -> None:
        self._calls: list[Call] = []
        #: The modules that got an input with a gradient, each with the one that it was frozen from.
        self._reached: dict[nn.Module, nn.Module] = {}
        modules = self.before.tree.modules
        suspects = set(filter(_is_suspect, set(map(type, modules))))
        for module in modules:
            if type(module) in suspects:  # even if it is not held yet, since a block may hold it
                add_hooks(module, handle, self._on_call, with_kwargs=True)

    def _on_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or module in self._reached:
            return
        hold = hold_of(module)
        # A module that would be in eval mode anyway has lost nothing by its hold.
        if not (hold and hold.mode) or hold.stats or was_warned(module, NAMED_IN_EVAL):
            return
        with contextlib.suppress(Exception):  # what cannot be copied is passed over
            if any(tensor.requires_grad for tensor in reachable_tensors((args, kwargs))):
                self._reached[module] = frozen_from(self.before.tree, module)
                is_new = all(type(call.module) is not type(module) for call in self._calls)
                if is_new or sum(call.size for call in self._calls) < MAX_BYTES:
                    self._calls.append(Call(module, args, kwargs))

    def find(self, after: Snapshot) -> Iterable[str]:
        return self._find(step_raised=False)

    def find_after_error(self) -> Iterable[str]:
        return self._find(step_raised=True)

    def _find(self, step_raised: bool) -> list[str]:
        verdicts = {call.module: _is_harmed(call, step_raised) for call in self._calls}
        # A module whose arguments there was no room to keep goes by the others of its class.
        classes = {type(module) for module, harmed in verdicts.items() if harmed}
        found = [
            module for module in self._reached if verdicts.get(module, type(module) in classes)
        ]
        return [self.before.paths.name_of(module) for module in found]

    def describe(self, paths: list[str]) -> str:
        names = self.before.paths
        found = {path: names.objects[names.by_name[path]] for path in paths}
        shown = [f"{path!r} ({type(module).__name__})" for path, module in found.items()]
        more = f" and {len(shown) - 8} more" if len(shown) > 8 else ""
        remedy = how_to_spare(names, {module: self._reached[module] for module in found.values()})
        return self.message.format(", ".join(shown[:8]) + more, remedy)


def _is_suspect(cls: type[nn.Module]) -> bool:
    return not is_judged(cls) and not known(cls).takes_no_hooks and reads_mode(cls)


def _is_harmed(call: Call, step_raised: bool) -> bool:
    """False too if the two modes cannot be compared."""
    try:
        with (
            keeping_random_states(call.device),
            keeping_surroundings(call.module),
            warnings.catch_warnings(),
            refusing_collectives(),
            torch.enable_grad(),
        ):
            warnings.simplefilter("ignore")
            return _compare(call, step_raised)
    except Exception:
        return False


def _compare(call: Call, step_raised: bool) -> bool:
    training, held = Rerun(call, True), Rerun(call, False)
    state = training.state()
    with keeping_random_states(call.device):
        wanted = training.outputs()
        is_steady = training.state() == state
    gradients = _gradients(call, wanted)
    try:
        got = held.outputs()
        held_gradients = _gradients(call, got)
    except Exception:
        return step_raised  # if the real call got through, only the copy is at fault
    if _loses_something(wanted, got) or any(
        ours.any() and not theirs.any() for ours, theirs in zip(gradients, held_gradients)
    ):
        return True
    if not is_steady or _is_the_same(call, wanted, gradients, got):
        return False
    # Noise may also come from a generator that we cannot see. Then training mode is unlike itself.
    return _is_the_same(call, wanted, gradients, training.outputs())


def _loses_something(wanted: list[Tensor], got: list[Tensor]) -> bool:
    """Whether a scalar loss has gone or become zero, or an output has lost its gradient."""

    def losses(outputs: list[Tensor]) -> int:
        return sum(t.requires_grad and t.numel() == 1 and bool(t != 0) for t in outputs)

    def count(outputs: list[Tensor], shape: torch.Size, requires_grad: bool) -> int:
        return sum(t.shape == shape and t.requires_grad is requires_grad for t in outputs)

    return losses(got) < losses(wanted) or any(
        count(got, shape, True) < count(wanted, shape, True)
        and count(got, shape, False) > count(wanted, shape, False)
        for shape in {tensor.shape for tensor in wanted if tensor.numel() > 1}
    )


def _is_the_same(
    call: Call, wanted: list[Tensor], gradients: list[Tensor], got: list[Tensor]
) -> bool:
    """Whether each wanted output has an equal, and those give the inputs the same gradients."""
    is_coarse = call.autocast or any(tensor.dtype in _HALF for tensor in [*call.inputs, *wanted])
    tolerance = 5e-2 if is_coarse else 1e-3  # the two modes may use different kernels
    equals: list[Tensor] = []
    for tensor in wanted:
        found = [other for other in got if _is_close(tensor, other, tolerance)]
        if not found:
            return False
        # Of several equals, take one that is alike in having a gradient, and not yet taken.
        found.sort(key=lambda other: any(other is taken for taken in equals))
        equals.append(min(found, key=lambda other: other.requires_grad != tensor.requires_grad))
    pairs = zip(gradients, _gradients(call, equals))
    return all(_is_close(ours, theirs, tolerance) for ours, theirs in pairs)


def _is_close(a: Tensor, b: Tensor, tolerance: float) -> bool:
    if a.shape != b.shape:
        return False
    if not (a.is_floating_point() or a.is_complex()):
        return bool((a == b).all())
    wide = torch.promote_types(a.dtype, torch.float32)
    a, b = (tensor.detach().to(wide).nan_to_num(0.0, 0.0, 0.0) for tensor in (a, b))
    return bool(torch.dist(a, b) <= tolerance * torch.linalg.vector_norm(a) + 1e-6)


def _gradients(call: Call, outputs: list[Tensor]) -> list[Tensor]:
    """The inputs' gradients for a sum of the outputs, with weights that are random but fixed."""
    live = [(place, tensor) for place, tensor in enumerate(outputs) if tensor.requires_grad]
    if not live:
        return [torch.zeros_like(tensor) for tensor in call.inputs]
    weights = [
        torch.randn(t.shape, generator=torch.Generator().manual_seed(place), device="cpu").to(t)
        for place, t in live
    ]
    tensors = [tensor for _, tensor in live]
    found = torch.autograd.grad(tensors, call.inputs, weights, retain_graph=True, allow_unused=True)
    return [torch.zeros_like(x) if grad is None else grad for x, grad in zip(call.inputs, found)]
