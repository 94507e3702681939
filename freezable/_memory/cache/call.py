"""One call of a cached module, with the runs that compute its samples and check them."""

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
from .batches import Batch, Mask, OutputForm
from .layers import Bound, Layers, inputs_of
from .padding import Padding
from .random import keeping_random_states, random_state
from .reasons import Bypass, Obstacle, Uncacheable
from .trace import Trace

#: Keyword arguments that a trainer passes to every part of a model. They count only if read.
PASSED_THROUGH: set[str] = set()
#: The bytes of some samples, by their index in the batch.
Rows = dict[int, bytes]
_CHECKED_SAMPLES = 8


class _Reached(Exception):
    """Ends a run at the last cached layer."""


class Call:
    """`mask` is the argument that `mask=` names."""

    def __init__(self, forward: Bound, layers: Layers, mask: object, padding: Padding) -> None:
        if is_transformed():
            raise Bypass("a tracer, a dispatch mode or torch.func is watching")
        self.forward, self.layers, self.padding = forward, layers, padding
        self.module, self.modules = cast(nn.Module, layers.module()), layers.find_frozen()
        kwargs = {k: v for k, v in forward.keywords.items() if k not in PASSED_THROUGH}
        self.inputs = inputs = Batch((forward.args, kwargs))
        if any(tensor.requires_grad for tensor in inputs.tensors):
            raise Bypass("an input requires a gradient")
        if not inputs.size:
            raise Bypass("the batch is empty") if any(inputs.is_batched) else Obstacle(why.NO_BATCH)
        self._mask_at = [i for i, tensor in enumerate(inputs.tensors) if tensor is mask]
        self.mask = self._read_mask()
        self.has_padding = not self.mask.all()
        #: The positions up to each sample's last one, which make up its key.
        self.keyed = self.mask.flip(1).cumsum(1).flip(1) > 0
        self.length, self.shortest = map(int, self.keyed.sum(1).min(0))
        tensors = [*inputs.tensors, next(self.modules[0].parameters(), inputs.tensors[0])]
        self.accelerators = {t.device for t in tensors if not (t.is_cpu or t.is_meta)}
        #: The caller's own result and its last cached layer's, if the module had to run first.
        self.returned: list[Any] = []
        self._watched: list[Any] = []
        #: The last cached layer's output, if the whole batch was computed and has padding.
        self.unabridged: list[Any] = []

    def _read_mask(self) -> Mask:
        """Check the mask, and find the inputs that are padded like it."""
        inputs = self.inputs
        if not self._mask_at:
            return self.mask_in(inputs.tensors)
        given = inputs.tensors[self._mask_at[0]]
        if given.shape[:-1] != (inputs.size,):
            raise Obstacle(why.BAD_MASK)
        inputs.follow(given, self.padding.unpadded)
        mask = inputs.on_host(self._mask_at[0]) != 0
        if not mask.any(1).all():
            raise Obstacle(why.BAD_MASK)
        return mask

    def mask_in(self, tensors: list[Tensor]) -> Mask:
        if self._mask_at:
            return tensors[self._mask_at[0]].cpu() != 0
        return torch.empty(len(tensors[self.inputs.is_batched.index(True)]), 0, device="cpu") != 0

    def run_watched(self) -> None:
        """Make the caller's own call, which may set things up, and keep what the layers give."""
        faults: list[bool] = []

        def around(number: int, forward: Bound) -> Any:
            with Trace(inputs_of(forward), is_passive=True) as trace:
                output = forward()
            if not any(tensor.requires_grad for tensor in tensors_in(output)):
                faults.append(trace.has_left_behind(1, output, self.modules))
                if number == self.layers.depth - 1 and not any(faults):
                    self._watched.append(copy.deepcopy(output))  # the caller may write to it
                    with contextlib.suppress(Uncacheable):  # `_split` raises it again below
                        return self.padding.watch(output, self.mask, has_zeros=False)
            return output

        try:
            self.returned.append(self.layers.run(self.forward, around))
        except Exception as error:  # the call is made again, in case that the trace is the cause
            raise Bypass("it raised an error") from error
        if any(faults):
            raise Uncacheable(why.LEAVES)
        for output in self._watched:  # shows which of its tensors do not follow the mask
            self._split(output, self.mask, {})

    def in_private(self) -> contextlib.ExitStack:
        """For the cache's own runs: this undoes their draws, and their assignments to attributes.

        New attributes stay, since one may say that something has been set up.
        """
        stack, has_grad = contextlib.ExitStack(), torch.is_grad_enabled()
        for own in [own for one in self.module.modules() for own in (vars(one), own_buffers(one))]:
            if isinstance(own, dict):  # a scripted module's buffers are not
                stack.callback(own.update, own.copy())
        stack.enter_context(keeping_random_states(*self.accelerators))
        stack.enter_context(torch.inference_mode(False))  # it changes the names of operations
        stack.enter_context(torch.set_grad_enabled(has_grad))
        return stack

    def run(
        self, tensors: list[Tensor], mask: Mask, trace: Trace | None = None
    ) -> tuple[OutputForm, Batch]:
        """Compute the cached layers for these tensors, which it takes out of the list."""
        outputs, skipped = [], dict[int, OutputForm]()
        before = random_state(self.accelerators)

        def around(number: int, forward: Bound) -> Any:
            output = trace.run_layer(forward, self.modules) if trace else forward()
            if number == self.layers.depth - 1:
                outputs.append(output)
                raise _Reached
            skipped[number] = OutputForm(Batch(output), {})
            return output

        args, kwargs = self.inputs.outline.fill(tensors)
        forward = partial(self.forward.func, *args, **self.forward.keywords | kwargs)
        try:
            with trace or contextlib.nullcontext(), contextlib.suppress(_Reached):
                self.layers.run(forward, around)
        except Bypass:
            raise
        except Exception as error:  # unless the whole batch has run, it may well raise too
            fault = Uncacheable if self.returned else Bypass
            raise fault(why.RAISES.format(type(error).__name__)) from error
        if random_state(self.accelerators) != before:
            raise Uncacheable(why.RANDOM)
        if Batch((args, kwargs)).outline != self.inputs.outline:
            raise Uncacheable(why.WRITES)
        del args, kwargs, forward, tensors[:]
        if not outputs or (trace and trace.has_left_behind(0, outputs, self.modules)):
            raise Uncacheable(why.LEAVES if outputs else why.NOT_REACHED)
        return self._split(outputs[0], mask, skipped)

    def _split(self, value: Any, mask: Mask, skipped: Any) -> tuple[OutputForm, Batch]:
        output = Batch(value)
        if any(tensor.requires_grad for tensor in output.tensors):
            raise Bypass("its output requires a gradient")
        if output.size != len(mask) or not all(output.is_batched):
            raise Uncacheable(why.NOT_BATCHED)
        output.follow(mask, self.padding.unpadded)
        return OutputForm(output, skipped), output

    def compute(self, samples: list[int], like: OutputForm, length: int | None = None) -> Rows:
        """The bytes of these samples, or of all if the caller's own call has just given them."""
        known = len(self.padding.unpadded)
        everything = list(range(self.inputs.size))
        if self._watched:
            samples, mask = everything, self.mask
            layout, output = self._split(self._watched.pop(), mask, like.skipped)
        elif samples:
            mask = self.mask[samples, :length]
            layout, output = self.run(self.inputs.take(samples, length), mask)
        else:
            return {}
        if layout.form != like.form:  # no fault if a tensor has turned out not to follow the mask
            raise (Bypass if len(self.padding.unpadded) > known else Uncacheable)(why.NOT_BATCHED)
        if self.has_padding and samples == everything and length is None:
            self.unabridged = [output.outline.fill(output.tensors)]
        return dict(zip(samples, output.rows(mask)))

    def check(self, keys: list[bytes], rows: Rows, like: OutputForm, epsilon: float) -> None:
        """Compute a few samples in other company, and one alone and unpadded, and compare."""
        order = random.Random(keys[0]).sample(range(len(keys)), len(keys))
        distinct = {keys[i]: i for i in [*order, self.shortest]}.values()  # these show the most
        chosen = list(dict.fromkeys([self.shortest, *distinct, *order]))[:_CHECKED_SAMPLES]
        trials = [(why.MIXES, self.compute(chosen[::2], like) | self.compute(chosen[1::2], like))]
        if (is_padded := self.length < self.mask.shape[1]) or len(keys) > 2:
            # The others stay in the comparison, to show how large the values usually are.
            alone = trials[0][1] | self.compute([self.shortest], like, self.length)
            trials.append((why.READS_PADDING if is_padded else why.MIXES, alone))
        for fault, ours in trials:
            expected, mask = [rows[i] for i in ours], self.mask[list(ours)]
            if not like.agree(list(ours.values()), expected, mask, epsilon):
                raise Uncacheable(fault)
