"""Running the cached layers for one call, and making sure that a hit would miss nothing of that.

There are two kinds of run. The *real call* is the one that the user asked for, with the whole batch
and all its effects. An *own run* is the cache's: it takes some of the samples, stops at the last
cached layer, and should leave no trace, for which `isolated` is there.

A *sample* is one index of the batch. A *form* is an output's nesting, shapes and dtypes. A *hit* is
a call that the cache answers from stored outputs, without running the cached layers.
"""

import contextlib
import copy
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._torch.tensors import tensors_in
from ..._torch.tree import own_buffers
from . import reasons as why
from .batches import Batch, Mask
from .call import Call
from .layers import BoundForward, tensor_arguments
from .nested import Flattened
from .outputs import OutputForm
from .random import keeping_random_states, random_state
from .reasons import Bypass, PermanentBypass
from .trace import Trace

#: The outputs of some samples as bytes, by their index in the batch.
OutputsBySample = dict[int, bytes]


class LayerOutput(NamedTuple):
    """The last cached layer's output, taken apart."""

    batch: Batch
    form: OutputForm
    #: Whether it was the first to show that one of its tensors does not follow the mask's length.
    has_revealed_unpadded: bool


def make_real_call(call: Call) -> Any | None:
    """Make the real call, put its result on `call`, and return the last cached layer's output.

    That is a copy, or None if the layer did not run or its output requires a gradient. Raises a
    `PermanentBypass` if a layer holds on to a tensor that it computed from its input.
    """
    watcher = _RealCallWatcher(call)
    try:
        call.real_result = call.layers.run_with(call.forward, watcher.run_layer)
    except Exception as error:  # the call is made again, in case that the trace is the cause
        raise Bypass("it raised an error") from error
    call.has_real_result = True
    if watcher.has_left_behind:
        raise PermanentBypass(why.LEAVES_A_TENSOR_BEHIND)
    if watcher.has_output:
        # Refuse a bad output at once, and learn which of its tensors do not follow the mask.
        _inspect_output(call, watcher.output_copy, call.mask, earlier_layers={})
    return watcher.output_copy


class _RealCallWatcher:
    """Runs the cached layers in the real call, and notes what they give and leave behind."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.has_left_behind = False
        self.has_output = False
        self.output_copy: Any = None

    def run_layer(self, number: int, forward: BoundForward) -> Any:
        call = self._call
        with Trace(tensor_arguments(forward), is_strict=False) as trace:
            output = forward()
        if any(tensor.requires_grad for tensor in tensors_in(output)):
            return output  # it cannot be cached, and its graph would count as left behind
        if trace.has_left_behind(output, call.cached_modules, include_inputs=False):
            self.has_left_behind = True
        if self.has_left_behind or not call.layers.is_last_cached(number):
            return output

        self.output_copy = copy.deepcopy(output)  # the caller may write to the original
        self.has_output = True
        try:
            return call.padding.with_gradient_watch(output, call.mask, is_zero_padded=False)
        except PermanentBypass:  # `make_real_call` refuses this output, once the call has finished
            return output


def encode_real_output(call: Call, real_output: Any, expected: OutputForm) -> OutputsBySample:
    """The output of each sample, from what `make_real_call` has returned."""
    output = _inspect_output(call, real_output, call.mask, expected.earlier_layers)
    _require_form(output, expected)
    return dict(enumerate(output.batch.encode(call.mask)))


def compute_samples(
    call: Call, samples: list[int], expected: OutputForm, max_length: int | None = None
) -> OutputsBySample:
    """The outputs of these samples from one own run, with padded inputs cut to `max_length`.

    If that is the whole of a batch with padding, it also sets `call.output_with_true_padding`.
    """
    if not samples:
        return {}
    mask = call.mask[samples, :max_length]
    output = make_own_run(call, call.inputs.copy_samples(samples, max_length), mask)
    _require_form(output, expected)
    is_whole_batch = samples == list(range(call.inputs.size)) and max_length is None
    if is_whole_batch and call.has_padding:
        call.output_with_true_padding = output.batch.unflatten()
    return dict(zip(samples, output.batch.encode(mask)))


def _require_form(output: LayerOutput, expected: OutputForm) -> None:
    """Raise a `Bypass` unless an output has the form that those of other batches had."""
    if output.form.hash == expected.hash:
        return
    if output.has_revealed_unpadded:
        # In `expected`, a tensor had the mask's length only by chance. The next call knows that.
        raise Bypass(why.OUTPUT_NOT_BATCHED)
    raise PermanentBypass(why.OUTPUT_NOT_BATCHED)


def make_own_run(
    call: Call, inputs: list[Tensor], mask: Mask, trace: Trace | None = None
) -> LayerOutput:
    """Run the module up to the last cached layer, with these inputs in place of the call's.

    This empties the list `inputs`, so that any of them which lives on was kept by the module.
    """
    run = _OwnRun(call, trace)
    run.run_on(inputs)
    inputs.clear()
    if not run.has_output:
        raise PermanentBypass(why.LAST_LAYER_NOT_CALLED)
    if trace and trace.has_left_behind(run.output, call.cached_modules, include_inputs=True):
        raise PermanentBypass(why.LEAVES_A_TENSOR_BEHIND)
    return _inspect_output(call, run.output, mask, run.earlier_layers)


class _StopRun(Exception):
    """Ends an own run at the last cached layer."""


class _OwnRun:
    """One run of the module up to its last cached layer, with what the cached layers gave."""

    def __init__(self, call: Call, trace: Trace | None) -> None:
        self._call = call
        self._trace = trace
        self.has_output = False
        self.output: Any = None
        #: The forms of the outputs of the cached layers before the last, by their numbers.
        self.earlier_layers: dict[int, OutputForm] = {}

    def run_on(self, inputs: list[Tensor]) -> None:
        """Run the module, and raise if it draws random numbers or changes its arguments."""
        call = self._call
        random_before = random_state(call.accelerators)
        args, kwargs = call.inputs.outline.fill(inputs)
        all_kwargs = call.forward.keywords | kwargs  # `kwargs` lacks those in `UNHASHED_KEYWORDS`
        self._run_to_last_layer(partial(call.forward.func, *args, **all_kwargs))

        if random_state(call.accelerators) != random_before:
            raise PermanentBypass(why.DRAWS_RANDOM_NUMBERS)
        has_changed_a_container = Flattened((args, kwargs)).outline != call.inputs.outline
        if has_changed_a_container:  # as by appending to a list that it was given
            raise PermanentBypass(why.WRITES_IN_PLACE)

    def _run_to_last_layer(self, forward: BoundForward) -> None:
        """Call `forward` under the trace, if there is one. Any error becomes a `Bypass`."""
        try:
            with self._trace or contextlib.nullcontext(), contextlib.suppress(_StopRun):
                self._call.layers.run_with(forward, self._run_layer)
        except Bypass:
            raise
        except Exception as error:
            reason = why.RAISES_FOR_A_PART.format(type(error).__name__)
            raise self._call.permanent_if_real_call_worked(reason) from error

    def _run_layer(self, number: int, forward: BoundForward) -> Any:
        call = self._call
        output = self._trace.run_layer(forward, call.cached_modules) if self._trace else forward()
        if call.layers.is_last_cached(number):
            self.output = output
            self.has_output = True
            raise _StopRun
        self.earlier_layers[number] = OutputForm(Batch(output), earlier_layers={})
        return output


def _inspect_output(
    call: Call, output: Any, mask: Mask, earlier_layers: dict[int, OutputForm]
) -> LayerOutput:
    """Take the last cached layer's output apart, and let `call.padding` learn from its shapes.

    Raises a `Bypass` unless each of its tensors has one row for each row of `mask`.
    """
    batch = Batch(output)
    if any(tensor.requires_grad for tensor in batch.tensors):
        raise Bypass("its output requires a gradient")
    if batch.size != len(mask) or not all(batch.is_batched):
        raise PermanentBypass(why.OUTPUT_NOT_BATCHED)
    unpadded_before = len(call.padding.unpadded_slots)
    call.padding.mark_padded_tensors(batch, mask)
    has_revealed_unpadded = len(call.padding.unpadded_slots) > unpadded_before
    return LayerOutput(batch, OutputForm(batch, earlier_layers), has_revealed_unpadded)


@contextlib.contextmanager
def isolated(call: Call) -> Iterator[None]:
    """A context for own runs, which undoes their random draws and their assignments."""
    is_grad_enabled = torch.is_grad_enabled()
    with (
        _undoing_assignments(call.root),
        keeping_random_states(*call.accelerators),
        torch.inference_mode(False),  # inference mode changes the names of operations
        torch.set_grad_enabled(is_grad_enabled),  # leaving inference mode switches gradients on
    ):
        yield


@contextlib.contextmanager
def _undoing_assignments(root: nn.Module) -> Iterator[None]:
    """A context that puts back the attributes and buffers of all the modules in `root`.

    New attributes stay, since one may say that something has been set up.
    """
    dicts = []
    for module in root.modules():
        for attributes in (vars(module), own_buffers(module)):
            if isinstance(attributes, dict) and attributes:  # scripted buffers are no dict
                dicts.append(attributes)
    copies = [attributes.copy() for attributes in dicts]
    try:
        yield
    finally:
        for attributes, before in zip(dicts, copies):
            attributes.update(before)
