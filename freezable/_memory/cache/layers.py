"""Running a module with something else in place of its cached layers.

With `layers=`, the module's own `forward` still runs, and calls each layer in turn. On a hit, the
last cached layer returns the stored output. The earlier ones return placeholders, which are only
computed if something other than the next layer uses them, such as a skip connection.

A module that is cached whole counts as its own only layer.

To *mark* a tensor is to make it require a gradient, for the sake of gradient checkpointing. Such a
tensor cannot be cached, so `LateMarks` puts marking off until after the cached layers.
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
from .batches import Batch
from .outputs import OutputForm
from .reasons import Bypass

#: A `forward` with its arguments.
Bound = partial[Any]


def inputs_of(forward: Bound) -> list[Tensor]:
    return tensors_in([forward.args, forward.keywords])


class Layers(threading.local):
    """A module and its named layers, the first `depth` of which this thread's call caches."""

    def __init__(self, module: weakref.ref[Any], refs: list[weakref.ref[Any]]) -> None:
        self.module = module
        self.refs = refs
        self.depth = 0
        #: While `run` is in progress, what runs in place of the cached layers.
        self._around: Callable[[int, Bound], Any] | None = None
        self._marks = LateMarks()

    def find_frozen(self) -> list[nn.Module]:
        """Set `depth` to the number of frozen layers at the start, and return their modules.

        Raises a `Bypass` if there are none. This is all that a module pays while it trains.
        """
        self.depth = 0
        modules: list[nn.Module] = []
        reason = "a layer was replaced"
        for ref in self.refs or [self.module]:
            layer = ref()
            if layer is None:
                break
            tree = Tree(layer)
            reason = _why_not_frozen(tree, is_whole=not self.refs)
            if reason:
                break
            self.depth += 1
            modules += tree.modules
        if not modules:
            raise Bypass(reason)
        return modules

    def run(self, forward: Bound, around: Callable[[int, Bound], Any]) -> Any:
        """Call the module, with `around` in place of each cached layer.

        `around` gets the layer's number and its bound `forward`, and returns the layer's output.
        """
        self._around = around
        try:
            self._marks.begin()
            result = forward() if self.refs else around(0, forward)
            return self._marks.end(result)
        finally:
            self._marks.end()  # in case `forward` has raised
            self._around = None

    def forward(self, number: int, _: object, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs in place of the `forward` of the named layer with this number."""
        if torch.compiler.is_compiling() or self._around is None or number >= self.depth:
            return original(*args, **kwargs)
        around = self._around
        layer = partial(original, *args, **kwargs)
        if number < self.depth - 1:
            return around(number, layer)
        self._around = None  # a second pass through the layers has other inputs
        # Only the first output, which has the hidden states, gets a mark.
        return self._marks.end(around(number, layer), count=1)

    def serve(self, forward: Bound, form: OutputForm, output: Any) -> Any:
        """Call the module without its cached layers, the last of which gives `output`.

        `form` describes the outputs of the earlier ones, for which placeholders are made.
        """
        skipped: weakref.WeakSet[_Skipped] = weakref.WeakSet()

        def around(number: int, layer: Bound) -> Any:
            # Something before the layers may train, which goes unnoticed with `check=False`.
            if any(tensor.requires_grad for tensor in inputs_of(layer)):
                return layer()
            if number not in form.skipped:
                return output if number == self.depth - 1 else layer()
            call = _Skipped(layer)
            skipped.add(call)
            return call.output(form.skipped[number])

        result = self.run(forward, around)
        # Compute the placeholders that outlive this call, before the weights can change.
        for call in list(skipped):
            call.run()
        return result


def _why_not_frozen(tree: Tree, is_whole: bool) -> str:
    """Why a layer cannot be cached just now, or "" if it can."""
    if any(param.requires_grad for _, _, param in tree.slots):
        return "a parameter requires a gradient"
    if not is_whole and not tree.slots:
        return ""  # an activation between layers is not frozen with them, so ignore its mode
    for module in tree.modules:
        # `is_exempt` is set for the classes that `freeze` itself leaves in training mode.
        if module.training and not policy_for(type(module)).is_exempt:
            return f"a {type(module).__name__} is in training mode"
    return ""


class _Skipped:
    """The call of a skipped layer. It lives only as long as a placeholder for its output does."""

    def __init__(self, forward: Bound) -> None:
        self._forward = forward
        device_type = next((tensor.device.type for tensor in inputs_of(forward)), "cpu")
        self._autocast = torch.autocast(device_type, enabled=torch.is_autocast_enabled(device_type))

    def output(self, form: OutputForm) -> Any:
        """An output of this form, with a placeholder for each tensor."""
        tensors = [torch.empty(0, dtype=one.dtype, device=one.device) for one in form.tensors]
        for tensor in tensors:
            tensor.__class__ = _Placeholder
            vars(tensor)["call"] = self
        self._placeholders: list[Any] = [weakref.ref(tensor) for tensor in tensors]
        return form.outline.fill(tensors)

    def run(self) -> None:
        """Turn the placeholders that still exist into ordinary tensors, with the right values."""
        refs = self._placeholders
        if not refs:  # it has run already
            return
        self._placeholders = []
        _resolve(inputs_of(self._forward))
        with self._autocast:
            values = Batch(self._forward()).tensors
        for ref, value in zip(refs, values, strict=True):
            tensor = ref()
            if tensor is not None:
                tensor.__class__ = Tensor
                tensor.__dict__ = {}
                tensor.data = value


class _Placeholder(Tensor):
    """Stands for an output of a skipped layer. Any use but reading `_KNOWN` has it computed."""

    _KNOWN = tuple(getattr(Tensor, name).__get__ for name in ("dtype", "device", "requires_grad"))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in cls._KNOWN:
            return super().__torch_function__(func, types, args)  # type: ignore[no-untyped-call]
        _resolve(tensors_in([args, kwargs]))
        return func(*args, **kwargs or {})


def _resolve(tensors: list[Tensor]) -> None:
    """Compute those of these tensors that are placeholders."""
    for tensor in tensors:
        if isinstance(tensor, _Placeholder):
            vars(tensor)["call"].run()
