"""Running the cached layers for one call, and making sure that a hit would skip no side effect.

There are two kinds of run. The *real call* is the one that the user asked for, with the whole batch
and all its effects. An *own run* is the cache's: it takes some of the samples, and stops at the
last cached layer. Own runs are made inside `undoing_side_effects`.

A `Trace` records the operators of a run. A layer *leaves a tensor behind* if a tensor that it has
computed from its input is still alive afterwards, apart from its output. `mask` is always the
padding mask, which is true at tokens. A tensor is *padded* if its second dimension is the mask's.
That may be so by chance, so `call.padding` remembers which tensors have ever had another length.

A *sample* is one index of the batch. A *form* is an output's nesting, shapes and dtypes. A *hit* is
a call that the cache answers from stored outputs, without running the cached layers. After a
`Bypass`, the call runs uncached. After a `PermanentBypass`, later calls with such arguments do too.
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
    #: Whether this output was the first to show that one of its tensors is not padded. Earlier
    #: forms may have taken that tensor for padded, if it had the mask's length by chance.
    makes_earlier_forms_stale: bool


def make_real_call(call: Call) -> Any | None:
    """Make the real call, put its result on `call`, and return the last cached layer's output.

    The returned output is a copy. It is None if the layer did not run or its output requires a
    gradient. Raises a `Bypass` if `forward` raises, if a layer leaves a tensor behind, or if the
    output cannot be stored.
    """
    watcher = _RealCallWatcher(call)
    try:
        call.real_result = call.layers.run_with(call.forward, watcher.run_layer)
    except Exception as error:
        # The watcher's trace may have caused the error. After a `Bypass`, the cache calls `forward`
        # again with no trace, so the user still gets any error that is the module's own.
        raise Bypass("it raised an error") from error
    call.has_real_result = True
    if watcher.has_left_behind:
        raise PermanentBypass(why.LEAVES_A_TENSOR_BEHIND)
    if watcher.has_output:
        batch = _as_storable_batch(watcher.output_copy, sample_count=len(call.mask))
        # Remember which tensors lack the mask's length, so that no own run takes them for padded.
        call.padding.note_unpadded_tensors(batch, call.mask)
    return watcher.output_copy


class _RealCallWatcher:
    """Runs the cached layers in the real call, and notes what they give and leave behind."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.has_left_behind = False
        self.has_output = False
        self.output_copy: Any = None

    def run_layer(self, number: int, forward: BoundForward) -> Any:
        """Run one cached layer of the real call, and note whether it leaves a tensor behind.

        Returns the layer's output. If this is the last cached layer and no layer has left a tensor
        behind, the output first goes through `_keep_and_watch_last_output`.
        """
        call = self._call
        with Trace(tensor_arguments(forward), raises_if_uncacheable=False) as trace:
            output = forward()
        if any(tensor.requires_grad for tensor in tensors_in(output)):
            return output  # it cannot be cached, and its graph would count as left behind
        # The inputs do not count as left behind, since the layer's caller still has them.
        if trace.has_left_behind(output, call.cached_modules, include_inputs=False):
            self.has_left_behind = True
        if self.has_left_behind or not call.layers.is_last_cached(number):
            return output
        return self._keep_and_watch_last_output(output)

    def _keep_and_watch_last_output(self, output: Any) -> Any:
        """Keep a copy of the last cached layer's output, and return what the module should get.

        For a batch with padding, the module gets an alias that requires a gradient. The backward
        pass then shows whether the loss reads the masked positions, which the cache does not store.
        """
        call = self._call
        self.output_copy = copy.deepcopy(output)  # the caller may write to the original
        self.has_output = True
        try:
            return call.padding.watch_for_reads_of_padding(output, call.mask, is_zero_padded=False)
        except PermanentBypass:
            # The output cannot be stored. `make_real_call` raises for that once the call is over.
            return output


def encode_real_output(call: Call, real_output: Any, expected: OutputForm) -> OutputsBySample:
    """Split what `make_real_call` has returned into the bytes of each sample.

    Raises a `Bypass` unless that output has the `expected` form.
    """
    # A form also describes the outputs of the cached layers before the last. The real call does not
    # record those, so we borrow them from `expected`.
    output = _take_output_apart(call, real_output, call.mask, expected.earlier_layers)
    _require_form(output, expected)
    return dict(enumerate(output.batch.encode(call.mask)))


def compute_samples(
    call: Call, samples: list[int], expected: OutputForm, max_length: int | None = None
) -> OutputsBySample:
    """The outputs of these samples from one own run, with padded inputs cut to `max_length`.

    The returned bytes leave out the masked positions, but the loss may need the values there. So if
    the samples are the whole of a batch with padding, the complete output is also put in
    `call.output_with_computed_padding`, from where the lookup serves it.
    """
    if not samples:
        return {}
    mask = call.mask[samples, :max_length]
    output = run_cached_layers_on(call, call.inputs.copy_samples(samples, max_length), mask)
    _require_form(output, expected)
    is_whole_batch = samples == list(range(call.inputs.size)) and max_length is None
    if is_whole_batch and call.has_padding:
        call.output_with_computed_padding = output.batch.unflatten()
    return dict(zip(samples, output.batch.encode(mask)))


def _require_form(output: LayerOutput, expected: OutputForm) -> None:
    """Raise a `Bypass` unless an output has the form that the outputs of other batches had.

    An output whose form varies with the batch, such as a matrix of shape (batch, batch), cannot be
    split into one row for each sample. So the bypass says that the output is not batched.
    """
    if output.form.hash == expected.hash:
        return
    if output.makes_earlier_forms_stale:
        # The fault may lie with `expected`. If its batch had a mask of length 16, then a pooled
        # output of shape (batch, 16) was mistaken for a padded tensor. `call.padding` now knows
        # better, so let the next call try again.
        raise Bypass(why.OUTPUT_NOT_BATCHED)
    raise PermanentBypass(why.OUTPUT_NOT_BATCHED)


def run_cached_layers_on(
    call: Call, inputs: list[Tensor], mask: Mask, trace: Trace | None = None
) -> LayerOutput:
    """Make an own run, up to the last cached layer, with these inputs in place of the call's.

    If `trace` is given, this raises a `PermanentBypass` when the module has kept an input tensor,
    or a tensor computed from one. It empties the list `inputs` before it looks for such tensors,
    since the list itself would keep the inputs alive.
    """
    run = _OwnRun(call, trace)
    run.run_on(inputs)
    inputs.clear()
    if not run.has_output:
        raise PermanentBypass(why.LAST_LAYER_NOT_CALLED)
    if trace and trace.has_left_behind(run.output, call.cached_modules, include_inputs=True):
        raise PermanentBypass(why.LEAVES_A_TENSOR_BEHIND)
    return _take_output_apart(call, run.output, mask, run.earlier_layers)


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
        random_before = random_state(call.accelerators_in_use)
        # The outline is the call's `(args, kwargs)`, with a gap in place of each tensor.
        args, kwargs = call.inputs.outline.fill(inputs)
        # The outline lacks the keywords that only the loss needs, such as `num_items_in_batch`.
        # Take those from the original call.
        all_kwargs = call.forward.keywords | kwargs
        self._run_to_last_layer(partial(call.forward.func, *args, **all_kwargs))

        if random_state(call.accelerators_in_use) != random_before:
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
            # If the real call has succeeded, the input is sound, so the bypass is permanent.
            raise self._call.permanent_if_real_call_worked(reason) from error

    def _run_layer(self, number: int, forward: BoundForward) -> Any:
        """Run one cached layer. Stop the run if it is the last, or else note its output's form."""
        call = self._call
        # The trace's `run_layer` calls `forward` too, but raises a `Bypass` for any side effect.
        output = self._trace.run_layer(forward, call.cached_modules) if self._trace else forward()
        if call.layers.is_last_cached(number):
            self.output = output
            self.has_output = True
            raise _StopRun
        self.earlier_layers[number] = OutputForm(Batch(output), earlier_layers={})
        return output


def _take_output_apart(
    call: Call, output: Any, mask: Mask, earlier_layers: dict[int, OutputForm]
) -> LayerOutput:
    """Work out the form of the last cached layer's output. Raises a `Bypass` if it is unstorable.

    First `call.padding` remembers, for later calls too, which of the output's tensors lack the
    mask's length. Then the tensors that have always had that length are marked as padded in
    `batch`, so that the form and the stored bytes leave out their padding.
    """
    batch = _as_storable_batch(output, sample_count=len(mask))
    found_new_unpadded = call.padding.note_unpadded_tensors(batch, mask)
    call.padding.mark_padded_tensors(batch, mask)
    form = OutputForm(batch, earlier_layers)
    return LayerOutput(batch, form, makes_earlier_forms_stale=found_new_unpadded)


def _as_storable_batch(output: Any, sample_count: int) -> Batch:
    """An output as a batch. Raises a `Bypass` unless it can be stored as one row per sample."""
    batch = Batch(output)
    if any(tensor.requires_grad for tensor in batch.tensors):
        raise Bypass("its output requires a gradient")
    if batch.size != sample_count or not all(batch.is_batched):
        raise PermanentBypass(why.OUTPUT_NOT_BATCHED)
    return batch


@contextlib.contextmanager
def undoing_side_effects(call: Call) -> Iterator[None]:
    """A context for own runs, which undoes their random draws and their assignments."""
    is_grad_enabled = torch.is_grad_enabled()
    with (
        _undoing_assignments(call.root),
        keeping_random_states(*call.accelerators_in_use),
        # The cache finds an output by a hash that includes the names of the traced operators. Those
        # names differ in inference mode, so own runs leave that mode to get the same hash.
        torch.inference_mode(False),
        torch.set_grad_enabled(is_grad_enabled),  # leaving inference mode switches gradients on
    ):
        yield


@contextlib.contextmanager
def _undoing_assignments(root: nn.Module) -> Iterator[None]:
    """A context that puts back the attributes and buffers of all the modules in `root`.

    Attributes that were added in the context stay. For example, a module may register a hook in its
    first call, and add an attribute to say so. Without the attribute, it would register a second.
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
