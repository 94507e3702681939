"""Running a module with something else in place of its cached layers.

A module that is cached whole counts as its own only layer.
"""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.eval_mode.policies import policy_for
from ..._torch.tensors import tensors_in
from ..._torch.tree import Tree
from ..marks import LateMarks
from .batches import Batch, OutputForm
from .reasons import Bypass

#: A `forward` with its arguments.
Bound = partial[Any]


def inputs_of(forward: Bound) -> list[Tensor]:
    return tensors_in([forward.args, forward.keywords])


class Layers(threading.local):
    """A module and its named layers, the first `depth` of which this thread's call caches."""

    def __init__(self, module: weakref.ref[Any], refs: list[weakref.ref[Any]]) -> None:
        self.module, self.refs, self.depth = module, refs, 0
        self._around: Callable[[int, Bound], Any] | None = None
        self._marks = LateMarks()

    def find_frozen(self) -> list[nn.Module]:
        """The modules in the frozen layers. This look is all that a module pays while it trains."""
        self.depth, modules, reason = 0, list[nn.Module](), "a layer was replaced"
        for layer in [ref() for ref in self.refs or [self.module]]:
            if layer is None or (reason := _why_live(tree := Tree(layer), not self.refs)):
                break
            self.depth, modules = self.depth + 1, modules + tree.modules
        if not modules:
            raise Bypass(reason)
        return modules

    def run(self, forward: Bound, around: Callable[[int, Bound], Any]) -> Any:
        """Call the module. `around` gets each cached layer's number and its bound `forward`."""
        self._around = around
        try:
            self._marks.begin()
            return self._marks.end(forward() if self.refs else around(0, forward))
        finally:
            self._marks.end()
            self._around = None

    def forward(self, number: int, _: object, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not (around := self._around) or number >= self.depth:
            return original(*args, **kwargs)
        if number == self.depth - 1:  # a second pass through the layers has other inputs
            self._around = None
            return self._marks.end(around(number, partial(original, *args, **kwargs)), count=1)
        return around(number, partial(original, *args, **kwargs))

    def serve(self, forward: Bound, layout: OutputForm, output: Any) -> Any:
        """Call the module without its cached layers, the last of which gives `output`."""
        skipped: weakref.WeakSet[_Skipped] = weakref.WeakSet()

        def around(number: int, layer: Bound) -> Any:
            # With check=False, no run has looked at what comes before the layers.
            if any(tensor.requires_grad for tensor in inputs_of(layer)):
                return layer()
            if number not in layout.skipped:
                return output if number == self.depth - 1 else layer()
            skipped.add(call := _Skipped(layer))
            return call.output(layout.skipped[number])

        result = self.run(forward, around)
        for call in list(skipped):  # the weights may have changed by the time that they are read
            call.run()
        return result


def _why_live(tree: Tree, is_whole: bool) -> str:
    """No freeze holds an activation between two layers, so the mode of one does not count."""
    if any(param.requires_grad for _, _, param in tree.slots):
        return "a parameter requires a gradient"
    modules = tree.modules if is_whole or tree.slots else []
    training = [one for one in modules if one.training and not policy_for(type(one)).keeps_mode]
    return f"a {type(training[0]).__name__} is in training mode" if training else ""


class _Skipped:
    """The call of a skipped layer. It lives only as long as a placeholder for its output does."""

    def __init__(self, forward: Bound) -> None:
        kind = next((tensor.device.type for tensor in inputs_of(forward)), "cpu")
        autocast = torch.autocast(kind, enabled=torch.is_autocast_enabled(kind))
        self._forward, self._autocast = forward, autocast

    def output(self, layout: OutputForm) -> Any:
        tensors = [torch.empty(0, dtype=dtype, device=on) for _, dtype, on, _, _ in layout.kinds]
        for tensor in tensors:
            tensor.__class__, vars(tensor)["call"] = _Placeholder, self
        self._placeholders: list[Any] = [weakref.ref(tensor) for tensor in tensors]
        return layout.outline.fill(tensors)

    def run(self) -> None:
        """Turn the placeholders that still exist into ordinary tensors, with the right values."""
        refs, self._placeholders = self._placeholders, []
        if refs:
            _resolve(inputs_of(self._forward))
            with self._autocast:
                values = Batch(self._forward()).tensors
            for ref, value in zip(refs, values, strict=True):
                if (tensor := ref()) is not None:
                    tensor.__class__, tensor.__dict__ = Tensor, {}
                    tensor.data = value


class _Placeholder(Tensor):
    """Stands for an output of a skipped layer. Any use but these few has it computed."""

    _KNOWN = tuple(getattr(Tensor, name).__get__ for name in ("dtype", "device", "requires_grad"))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in cls._KNOWN:
            return super().__torch_function__(func, types, args)  # type: ignore[no-untyped-call]
        _resolve(tensors_in([args, kwargs]))
        return func(*args, **kwargs or {})


def _resolve(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        if isinstance(tensor, _Placeholder):
            vars(tensor)["call"].run()
