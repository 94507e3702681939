"""One call of a cached module, with the runs that compute its samples and check them.

There are two kinds of run. `run_watched` makes the caller's own call, with all its effects. `run`
is the cache's own: it takes some of the samples, stops at the last cached layer, and should leave
no trace, for which `isolated` is there.

A *sample* is one index of the batch. A *check* computes a few samples again in other batches, to
see whether their outputs depend on the rest of the batch or on padding.
"""

import contextlib
import copy
import random
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..._torch.private.autograd import is_transformed
from ..._torch.tensors import tensors_in
from ..._torch.tree import own_buffers
from . import reasons as why
from .batches import Batch, Mask
from .layers import Bound, Layers, inputs_of
from .outputs import OutputForm
from .padding import Padding
from .random import keeping_random_states, random_state
from .reasons import Bypass, Obstacle, Uncacheable
from .trace import Trace

#: Keyword arguments that a trainer passes to every part of a model. They count only if read.
PASSED_THROUGH: set[str] = set()
#: The output of some samples as bytes, by their index in the batch.
Encoded = dict[int, bytes]
#: How many samples a check computes again, at most.
_CHECKED_SAMPLES = 8


class _Reached(Exception):
    """Ends a run at the last cached layer."""


class Call:
    """The arguments of one call, taken apart. Raises a `Bypass` if the cache cannot serve it."""

    def __init__(self, forward: Bound, layers: Layers, mask: object, padding: Padding) -> None:
        """`forward` is the module's own `forward`, bound to the arguments of this call.

        `mask` is the value of the argument that `mask=` names, if any.
        """
        if is_transformed():
            raise Bypass("a tracer, a dispatch mode or torch.func is watching")
        self.forward = forward
        self.layers = layers
        self.padding = padding
        self.module = cast(nn.Module, layers.module())
        #: All the modules in the layers that this call caches.
        self.modules = layers.find_frozen()

        kwargs = {
            name: value for name, value in forward.keywords.items() if name not in PASSED_THROUGH
        }
        inputs = Batch((forward.args, kwargs))
        self.inputs = inputs
        if any(tensor.requires_grad for tensor in inputs.tensors):
            raise Bypass("an input requires a gradient")
        if not inputs.size:
            if any(inputs.is_batched):
                raise Bypass("the batch is empty")
            raise Obstacle(why.NO_BATCH)

        # Without a mask, `self.mask` has no positions, so every length below is 0.
        self._mask_index = next((i for i, one in enumerate(inputs.tensors) if one is mask), None)
        self.mask = self._read_mask()
        self.has_padding = not self.mask.all()
        #: The positions up to each sample's last unmasked one, which make up its key.
        self.keyed = self.mask.flip(1).cumsum(1).flip(1) > 0
        length, index = self.keyed.sum(1).min(0)
        #: The index of the shortest sample, and its length.
        self.shortest = int(index)
        self.shortest_length = int(length)

        first_weight = next(self.modules[0].parameters(), inputs.tensors[0])
        tensors = [*inputs.tensors, first_weight]
        self.accelerators = {one.device for one in tensors if not (one.is_cpu or one.is_meta)}

        # Each of these lists is empty or has one value, which may itself be None.
        #: The result of the caller's own call, if `run_watched` has made it.
        self.returned: list[Any] = []
        #: A copy of the last cached layer's output in that call.
        self._watched: list[Any] = []
        #: That layer's output with its true values at masked positions, if all of it was computed.
        self.unabridged: list[Any] = []

    def _read_mask(self) -> Mask:
        """Check the mask, and find the inputs that are padded like it."""
        inputs = self.inputs
        if self._mask_index is None:
            return self.mask_in(inputs.tensors)
        given = inputs.tensors[self._mask_index]
        if given.shape[:-1] != (inputs.size,):
            raise Obstacle(why.BAD_MASK)
        inputs.find_padded(given, self.padding.unpadded)
        mask = inputs.on_host(self._mask_index) != 0
        if not mask.any(1).all():
            raise Obstacle(why.BAD_MASK)
        return mask

    def mask_in(self, tensors: list[Tensor]) -> Mask:
        """The mask among tensors arranged like this call's inputs, or one with no positions."""
        if self._mask_index is not None:
            return tensors[self._mask_index].cpu() != 0
        first_batched = tensors[self.inputs.is_batched.index(True)]
        return torch.empty(len(first_batched), 0, dtype=torch.bool, device="cpu")

    def run_watched(self) -> None:
        """Make the caller's own call, which may set things up, and keep what the layers give.

        Raises `Uncacheable` if a layer holds on to a tensor that it computed from its input.
        """
        left_behind: list[bool] = []

        def around(number: int, forward: Bound) -> Any:
            with Trace(inputs_of(forward), is_passive=True) as trace:
                output = forward()
            if any(tensor.requires_grad for tensor in tensors_in(output)):
                return output  # it cannot be cached, and its graph would count as left behind
            left_behind.append(trace.has_left_behind(output, self.modules, since=1))
            if number == self.layers.depth - 1 and not any(left_behind):
                self._watched.append(copy.deepcopy(output))  # the caller may write to it
                with contextlib.suppress(Uncacheable):  # `_split` raises it again below
                    return self.padding.watch(output, self.mask, has_zeros=False)
            return output

        try:
            self.returned.append(self.layers.run(self.forward, around))
        except Exception as error:  # the call is made again, in case that the trace is the cause
            raise Bypass("it raised an error") from error
        if any(left_behind):
            raise Uncacheable(why.LEAVES)
        for output in self._watched:  # shows which of its tensors do not follow the mask
            self._split(output, self.mask, {})

    def isolated(self) -> contextlib.ExitStack:
        """A context for the cache's own runs, which undoes their random draws and assignments.

        New attributes stay, since one may say that something has been set up.
        """
        dicts = []
        for module in self.module.modules():
            for attributes in (vars(module), own_buffers(module)):
                if isinstance(attributes, dict) and attributes:  # scripted buffers are no dict
                    dicts.append(attributes)
        copies = [attributes.copy() for attributes in dicts]

        def undo_assignments() -> None:
            for attributes, before in zip(dicts, copies):
                attributes.update(before)

        has_grad = torch.is_grad_enabled()
        stack = contextlib.ExitStack()
        stack.callback(undo_assignments)
        stack.enter_context(keeping_random_states(*self.accelerators))
        stack.enter_context(torch.inference_mode(False))  # it changes the names of operations
        stack.enter_context(torch.set_grad_enabled(has_grad))
        return stack

    def run(
        self, tensors: list[Tensor], mask: Mask, trace: Trace | None = None
    ) -> tuple[OutputForm, Batch]:
        """Compute the cached layers, and return the form of their output and the output itself.

        `tensors` take the place of the call's own, and `mask` is their mask. This empties that
        list, so that `trace` can see whether the module has kept an input.
        """
        outputs = []
        skipped: dict[int, OutputForm] = {}
        random_before = random_state(self.accelerators)

        def around(number: int, forward: Bound) -> Any:
            output = trace.run_layer(forward, self.modules) if trace else forward()
            if number == self.layers.depth - 1:
                outputs.append(output)
                raise _Reached
            skipped[number] = OutputForm(Batch(output), {})
            return output

        args, kwargs = self.inputs.outline.fill(tensors)
        forward = partial(self.forward.func, *args, **(self.forward.keywords | kwargs))
        try:
            with trace or contextlib.nullcontext(), contextlib.suppress(_Reached):
                self.layers.run(forward, around)
        except Bypass:
            raise
        except Exception as error:
            # The error counts against the module only if the caller's own call has succeeded.
            fault = Uncacheable if self.returned else Bypass
            raise fault(why.RAISES.format(type(error).__name__)) from error

        if random_state(self.accelerators) != random_before:
            raise Uncacheable(why.RANDOM)
        if Batch((args, kwargs)).outline != self.inputs.outline:
            raise Uncacheable(why.WRITES)
        # Drop our references to the inputs, so that any which live on were kept by the module.
        del args, kwargs, forward
        tensors.clear()
        if not outputs:
            raise Uncacheable(why.NOT_REACHED)
        if trace and trace.has_left_behind(outputs, self.modules, since=0):
            raise Uncacheable(why.LEAVES)
        return self._split(outputs[0], mask, skipped)

    def _split(
        self, value: Any, mask: Mask, skipped: dict[int, OutputForm]
    ) -> tuple[OutputForm, Batch]:
        """Take the last cached layer's output apart, and check that it has each sample's part.

        `skipped` has the forms of the earlier layers' outputs, by the numbers of those layers.
        """
        output = Batch(value)
        if any(tensor.requires_grad for tensor in output.tensors):
            raise Bypass("its output requires a gradient")
        if output.size != len(mask) or not all(output.is_batched):
            raise Uncacheable(why.NOT_BATCHED)
        output.find_padded(mask, self.padding.unpadded)
        return OutputForm(output, skipped), output

    def compute(self, samples: list[int], like: OutputForm, length: int | None = None) -> Encoded:
        """The outputs of these samples, or of all if the caller's own call has just given them.

        Raises a `Bypass` unless they have the shapes, dtypes and nesting that `like` describes.
        Padded inputs are cut to `length`.
        """
        unpadded_before = len(self.padding.unpadded)
        everything = list(range(self.inputs.size))
        if self._watched:
            samples = everything
            mask = self.mask
            form, output = self._split(self._watched.pop(), mask, like.skipped)
        elif samples:
            mask = self.mask[samples, :length]
            form, output = self.run(self.inputs.take(samples, length), mask)
        else:
            return {}

        if form.hash != like.hash:
            if len(self.padding.unpadded) > unpadded_before:
                # A tensor had the mask's length only by chance. The next call will know that.
                raise Bypass(why.NOT_BATCHED)
            raise Uncacheable(why.NOT_BATCHED)
        if self.has_padding and samples == everything and length is None:
            self.unabridged = [output.outline.fill(output.tensors)]
        return dict(zip(samples, output.encode(mask)))

    def check(self, keys: list[bytes], outputs: Encoded, like: OutputForm, epsilon: float) -> None:
        """Raise unless samples give these outputs in other batches too, and without padding.

        `keys` has the key of each sample, and `like` is the form of `outputs`. `epsilon` is the
        machine epsilon of the computation, which says how far rounding may change a result.
        """
        chosen = self._samples_to_check(keys)
        in_halves = self.compute(chosen[::2], like) | self.compute(chosen[1::2], like)
        trials = [(why.MIXES, in_halves)]
        is_padded = self.shortest_length < self.mask.shape[1]
        # Run the shortest sample alone and unpadded, unless the halves have done just that.
        if is_padded or len(keys) > 2:
            alone = self.compute([self.shortest], like, self.shortest_length)
            # The others stay in the comparison, to show how large the values usually are.
            trials.append((why.READS_PADDING if is_padded else why.MIXES, in_halves | alone))

        for fault, computed in trials:
            samples = list(computed)
            expected = [outputs[i] for i in samples]
            if not like.agree(list(computed.values()), expected, self.mask[samples], epsilon):
                raise Uncacheable(fault)

    def _samples_to_check(self, keys: list[bytes]) -> list[int]:
        """The shortest sample, and others at random. Distinct ones show most, so they go first."""
        shuffled = random.Random(keys[0]).sample(range(len(keys)), len(keys))
        one_for_each_key = {keys[i]: i for i in [*shuffled, self.shortest]}
        in_order = dict.fromkeys([self.shortest, *one_for_each_key.values(), *shuffled])
        return list(in_order)[:_CHECKED_SAMPLES]
