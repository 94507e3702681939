"""Running a module with something else in place of its cached layers.

With `layers=`, the module's own `forward` still runs, and calls each layer in turn. On a hit, the
last cached layer returns the stored output. The earlier ones return placeholders, which are only
computed if something other than the next layer uses them, such as a skip connection.

A module that is cached whole counts as its own only layer, with the number 0.

A *hit* is a call that the cache answers. A *form* is an output's nesting, shapes and dtypes.

To *mark* a tensor is to make it require a gradient, which gradient checkpointing needs of a layer's
input. A hook on the frozen embeddings may ask for a mark, but a marked tensor cannot be cached. So
`LateMarks` only notes such requests, and the output of the cached layers gets the mark instead.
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
        #: The substitute is set only during `run_with`, until the last cached layer is reached.
        self._substitute: Substitute | None = None
        self._late_marks = LateMarks()

    def select_frozen_layers_for_call(self) -> list[nn.Module]:
        """Set `cached_count` to the number of frozen layers at the start, and return their modules.

        If even the first layer is not frozen, there is nothing to cache. This then raises a
        `Bypass`, which makes the call run without the cache.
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
        """All the modules in a layer. Raises a `Bypass` if the layer is gone, or is not frozen.

        A layer counts as frozen if no parameter requires a gradient and it is in eval mode.
        """
        if layer is None:
            raise Bypass("a layer was replaced")
        tree = Tree(layer)
        parameters = (param for _owner, _name, param in tree.slots)
        if any(param.requires_grad for param in parameters):
            raise Bypass("a parameter requires a gradient")
        # A ReLU in `layers=` may stay in training mode when the layers around it are frozen. So a
        # named layer with no parameters need not be in eval mode. An active Dropout passes here
        # too, but is refused later, when it is seen to draw random numbers.
        is_parameterless_named_layer = not tree.slots and not self._is_cached_whole
        if not is_parameterless_named_layer:
            _require_eval_mode(tree.modules)
        return tree.modules

    def is_last_cached(self, number: int) -> bool:
        return number == self.cached_count - 1

    def run_with(self, forward: BoundForward, substitute: Substitute) -> Any:
        """Call the module's `forward`, with `substitute` in place of each cached layer.

        Marking is put off until the cached layers are done. If a hook has asked for a mark, the
        output of the cached layers gets the mark instead.
        """
        self._substitute = substitute
        try:
            self._late_marks.begin()
            # Named layers reach the substitute through `forward_of_layer`.
            result = substitute(0, forward) if self._is_cached_whole else forward()
            # This marks the output of a module that is cached whole. With `layers=`, the mark is
            # made in `forward_of_layer`. This second call then does no harm, since it leaves alone
            # any tensor whose gradient reaches a trainable parameter.
            return self._late_marks.end_and_mark(result)
        finally:
            self._late_marks.end()  # after an error, marking must not stay put off
            self._substitute = None

    def forward_of_layer(
        self, number: int, _layer: nn.Module, original: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Runs in place of `original`, the `forward` of the named layer with this number.

        During `run_with`, a cached layer calls the substitute. Any other call goes to `original`.
        """
        if torch.compiler.is_compiling():  # compiled code never uses the cache
            return original(*args, **kwargs)
        substitute = self._substitute
        if substitute is None or number >= self.cached_count:
            return original(*args, **kwargs)
        forward = partial(original, *args, **kwargs)
        if not self.is_last_cached(number):
            return substitute(number, forward)

        # If the module calls its layers a second time, they get other inputs and must really run.
        self._substitute = None
        output = substitute(number, forward)
        # The layers after this one may train, so their input needs its mark now. Only the first
        # tensor of the output gets a mark, since the first tensor has the hidden states.
        return self._late_marks.end_and_mark(output, only_hidden_states=True)

    def run_skipping_cached_layers(
        self, forward: BoundForward, form: OutputForm, output: Any
    ) -> Any:
        """Answer a hit: call the module, but have its last cached layer just return `output`.

        The cached layers before the last return placeholders, which `form` describes.
        """
        deferred_calls: weakref.WeakSet[_DeferredCall] = weakref.WeakSet()

        def skip_layer(number: int, layer_forward: BoundForward) -> Any:
            # With `cache_outputs(check=False)`, the lookup does not notice that a module before
            # the cached layers has begun to train. Its gradient has to pass through this layer.
            input_needs_grad = any(one.requires_grad for one in tensor_arguments(layer_forward))
            if input_needs_grad:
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
        # Remember whether autocast is on, since the layer may run after that block has ended.
        device_type = next((tensor.device.type for tensor in tensor_arguments(forward)), "cpu")
        self._autocast = torch.autocast(device_type, enabled=torch.is_autocast_enabled(device_type))
        self._unfilled: list[weakref.ref[Tensor]] = []

    def make_placeholders(self, form: OutputForm) -> Any:
        """An output of this form, with a placeholder for each tensor.

        A placeholder is an empty tensor whose class is switched. If the layer runs after all, the
        same object gets the values and its old class, so whoever holds it has the real output.
        """
        tensors = [torch.empty(0, dtype=one.dtype, device=one.device) for one in form.tensors]
        for tensor in tensors:
            tensor.__class__ = _Placeholder
            vars(tensor)["deferred_call"] = self
        self._unfilled = [weakref.ref(tensor) for tensor in tensors]
        return form.outline.fill(tensors)

    def fill_placeholders(self) -> None:
        """Run the layer, and turn the placeholders that still exist into its output's tensors."""
        refs = self._unfilled
        if not refs:  # the layer has run already
            return
        self._unfilled = []
        # This layer's inputs may be placeholders too, so first run the layers that they come from.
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

    #: The getters of the properties that a placeholder can answer without running the layer.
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
