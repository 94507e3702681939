"""Running a module with something else in place of its cached layers.

With `layers=`, the module's own `forward` still runs, and calls each layer in turn. On a hit, the
last cached layer returns the stored output. The earlier ones return placeholders, which are only
computed if something other than the next layer uses them, such as a skip connection.

A module that is cached whole counts as its own only layer, with the number 0.

To *mark* a tensor is to make it require a gradient, for the sake of gradient checkpointing. Such a
tensor cannot be cached, so `LateMarks` puts marking off from its `begin()` until
`end_and_mark(value)`, which returns the value with the marks that are due.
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
from .nested import Flattened
from .outputs import OutputForm
from .reasons import Bypass

#: A `forward` with its arguments.
BoundForward = partial[Any]
#: What runs in place of each cached layer. It gets the layer's number and its bound `forward`, and
#: returns the layer's output.
Substitute = Callable[[int, BoundForward], Any]


def tensor_arguments(forward: BoundForward) -> list[Tensor]:
    return tensors_in([forward.args, forward.keywords])


class Layers(threading.local):
    """A module and the layers that `layers=` names, with how this thread's call treats them."""

    def __init__(self, root_ref: weakref.ref[Any], layer_refs: list[weakref.ref[Any]]) -> None:
        #: The module that `cache_outputs` was given.
        self.root_ref = root_ref
        self._is_cached_whole = not layer_refs
        self._layer_refs = layer_refs or [root_ref]
        #: How many layers this call caches, counted from the first.
        self.cached_count = 0
        #: It is set only during `run_with`, until the last cached layer is reached.
        self._substitute: Substitute | None = None
        self._late_marks = LateMarks()

    def choose_cached_modules(self) -> list[nn.Module]:
        """Have this call cache the frozen layers at the start, and return all modules in those.

        Raises a `Bypass` if there are none. This is all that a module pays while it trains.
        """
        self.cached_count = 0
        modules: list[nn.Module] = []
        for ref in self._layer_refs:
            try:
                modules += self._modules_of_frozen(ref())
            except Bypass:
                if self.cached_count == 0:
                    raise
                break
            self.cached_count += 1
        return modules

    def _modules_of_frozen(self, layer: nn.Module | None) -> list[nn.Module]:
        """All the modules in a layer. Raises a `Bypass` if it is gone, or is not frozen."""
        if layer is None:
            raise Bypass("a layer was replaced")
        tree = Tree(layer)
        parameters = (param for _, _, param in tree.slots)
        if any(param.requires_grad for param in parameters):
            raise Bypass("a parameter requires a gradient")
        # An activation between layers is not frozen with them, so its mode does not count.
        has_parameters = bool(tree.slots)
        if has_parameters or self._is_cached_whole:
            _require_eval_mode(tree.modules)
        return tree.modules

    def is_last_cached(self, number: int) -> bool:
        return number == self.cached_count - 1

    def run_with(self, forward: BoundForward, substitute: Substitute) -> Any:
        """Call the module's `forward`, with `substitute` in place of each cached layer."""
        self._substitute = substitute
        try:
            self._late_marks.begin()
            # Named layers reach the substitute through `forward_of_layer`.
            result = substitute(0, forward) if self._is_cached_whole else forward()
            return self._late_marks.end_and_mark(result)
        finally:
            self._late_marks.end()  # after an error, marking must not stay put off
            self._substitute = None

    def forward_of_layer(
        self, number: int, _layer: nn.Module, original: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Runs in place of `original`, the `forward` of the named layer with this number."""
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        substitute = self._substitute
        if substitute is None or number >= self.cached_count:
            return original(*args, **kwargs)
        forward = partial(original, *args, **kwargs)
        if not self.is_last_cached(number):
            return substitute(number, forward)

        self._substitute = None  # a second pass through the layers has other inputs
        output = substitute(number, forward)
        # The layers after this one may train, so their input needs its mark now. Only the first
        # tensor gets one, since that has the hidden states.
        return self._late_marks.end_and_mark(output, only_first=True)

    def serve(self, forward: BoundForward, form: OutputForm, output: Any) -> Any:
        """Call the module without its cached layers, the last of which gives `output`."""
        deferred_calls: weakref.WeakSet[_DeferredCall] = weakref.WeakSet()

        def skip_layer(number: int, layer_forward: BoundForward) -> Any:
            # Something before the layers may train, which goes unnoticed with `check=False`.
            if any(tensor.requires_grad for tensor in tensor_arguments(layer_forward)):
                return layer_forward()
            if self.is_last_cached(number):
                return output
            if number not in form.earlier_layers:  # the run that gave `form` did not call it
                return layer_forward()
            deferred = _DeferredCall(layer_forward)
            deferred_calls.add(deferred)
            return deferred.make_placeholders(form.earlier_layers[number])

        result = self.run_with(forward, skip_layer)
        # Compute the placeholders that outlive this call, before the weights can change.
        for deferred in list(deferred_calls):
            deferred.fill_placeholders()
        return result


def _require_eval_mode(modules: list[nn.Module]) -> None:
    for module in modules:
        # `is_exempt` is set for the classes that `freeze` itself leaves in training mode.
        if module.training and not policy_for(type(module)).is_exempt:
            raise Bypass(f"a {type(module).__name__} is in training mode")


class _DeferredCall:
    """The call of a skipped layer. It lives only as long as a placeholder for its output does."""

    def __init__(self, forward: BoundForward) -> None:
        self._forward = forward
        # It may run after the caller's `autocast` block has ended.
        device_type = next((tensor.device.type for tensor in tensor_arguments(forward)), "cpu")
        self._autocast = torch.autocast(device_type, enabled=torch.is_autocast_enabled(device_type))
        self._unfilled: list[weakref.ref[Tensor]] = []

    def make_placeholders(self, form: OutputForm) -> Any:
        """An output of this form, with a placeholder for each tensor."""
        tensors = [torch.empty(0, dtype=one.dtype, device=one.device) for one in form.tensors]
        for tensor in tensors:
            tensor.__class__ = _Placeholder
            vars(tensor)["deferred_call"] = self
        self._unfilled = [weakref.ref(tensor) for tensor in tensors]
        return form.outline.fill(tensors)

    def fill_placeholders(self) -> None:
        """Run the layer, and turn the placeholders that still exist into its output's tensors."""
        refs = self._unfilled
        if not refs:  # it has run already
            return
        self._unfilled = []
        _fill_placeholders_among(tensor_arguments(self._forward))
        with self._autocast:
            values = Flattened(self._forward()).tensors
        for ref, value in zip(refs, values, strict=True):
            placeholder = ref()
            if placeholder is not None:
                placeholder.__class__ = Tensor
                placeholder.__dict__ = {}
                placeholder.data = value


class _Placeholder(Tensor):
    """Stands for an output of a skipped layer, which runs as soon as the values are needed."""

    #: The getters of the properties that are right even before that.
    _FREE_GETTERS = tuple(
        getattr(Tensor, name).__get__ for name in ("dtype", "device", "requires_grad")
    )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in cls._FREE_GETTERS:
            return super().__torch_function__(func, types, args)  # type: ignore[no-untyped-call]
        _fill_placeholders_among(tensors_in([args, kwargs]))
        return func(*args, **kwargs or {})  # they are ordinary tensors now


def _fill_placeholders_among(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        if isinstance(tensor, _Placeholder):
            vars(tensor)["deferred_call"].fill_placeholders()
