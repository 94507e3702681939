"""One call of a cached module, with the runs that identify it, compute samples and check them."""

import contextlib
import functools
import random
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._model._random import keeping_random_states, random_state
from .._model._tensors import tensors_in
from ._batches import Batch, Layout, fill, hash_of
from ._identity import keeping_attributes
from ._layers import Bound, Deferred, Layers, Skipped, inputs_of
from ._reasons import Bypass, Obstacle, Uncacheable
from ._trace import DRAWS_NUMBERS, Trace

#: Keyword arguments that a trainer passes to every part of a model. They count only if read.
PASSED_THROUGH: set[str] = set()
_CHECKED_SAMPLES = 8


class Result(NamedTuple):
    """What a run has given: the output of the last cached layer, and the looks of the others'."""

    layout: Layout
    rows: list[bytes]
    skipped: dict[int, Skipped]

    def form(self) -> bytes:
        return hash_of(self.layout.form, [looks.outline for looks in self.skipped.values()])


class Part(NamedTuple):
    """What is cached just now: how many layers, and all the modules in them."""

    layers: Layers
    depth: int
    modules: list[nn.Module]


class _Reached(Exception):
    """Ends a run at the last cached layer."""


class Call:
    def __init__(self, forward: Bound, part: Part, mask: object, unpadded: set[bytes]) -> None:
        self.forward, self.part, self._unpadded = forward, part, unpadded
        kwargs = {k: v for k, v in forward.keywords.items() if k not in PASSED_THROUGH}
        self.inputs = inputs = Batch((forward.args, kwargs), "arguments have")
        if any(tensor.requires_grad for tensor in inputs.tensors):
            raise Bypass("an input requires a gradient")
        if not inputs.size:
            if any(inputs.is_batched):
                raise Bypass("the batch is empty")
            raise Obstacle("it was called with no batch. Pass the samples as a tensor")
        #: Where the mask is among the tensors, and the positions up to each sample's last.
        self._mask_at = next((i for i, t in enumerate(inputs.tensors) if t is mask), None)
        self.mask = self._used = self.mask_in(inputs.tensors)
        if self.mask is not None:
            if self.mask.dim() != 2 or len(self.mask) != inputs.size or not self.mask.any(1).all():
                raise Obstacle(
                    "its mask is not a matrix with some nonzero entries for each sample. Pass one "
                    "of shape (batch, length) that is zero for padding"
                )
            self._used = self.mask.flip(1).cumsum(1).flip(1) > 0
        inputs.follow(self.mask, unpadded)
        self.lengths = [0] * inputs.size if self._used is None else self._used.sum(1).tolist()
        self._shortest = self.lengths.index(min(self.lengths))
        self.is_padded = self._used is not None and not self._used.all()
        #: The caller's own result, if the module had to run before the cache could.
        self.returned: list[Any] = []
        self._watched: list[tuple[Batch, dict[int, Skipped]]] = []

    def mask_in(self, tensors: Sequence[Tensor]) -> Tensor | None:
        return None if self._mask_at is None else tensors[self._mask_at].cpu() != 0

    @functools.cached_property
    def samples(self) -> list[bytes]:
        return [hash_of(row) for row in self.inputs.rows(self._used, in_short=True)]

    @functools.cached_property
    def devices(self) -> list[torch.device]:
        """The accelerators in use. One parameter stands for all, since each hit has to ask."""
        tensors = [*self.inputs.tensors, next(self.part.modules[0].parameters(), None)]
        return sorted({t.device for t in tensors if t is not None and not t.is_cpu}, key=str)

    def sample_to_keep(self) -> list[Tensor]:
        """The shortest, with one padded position if it has any, so that the mask is used."""
        return self.inputs.take([self._shortest], self.lengths[self._shortest] + 1)

    def run_watched(self) -> None:
        """Make the caller's own call, which may set things up, and keep what the layers give."""
        skipped: dict[int, Skipped] = {}
        faults: list[Bypass] = []

        def around(number: int, forward: Bound) -> Any:
            before = random_state(self.devices)
            with Trace(inputs_of(forward), is_passive=True) as trace:
                output = forward()
            try:
                if number < self.part.depth - 1:
                    skipped[number] = Skipped(output)
                else:  # the caller may write to it
                    batch = self._output(output, self.inputs.size, self.mask)
                    batch.tensors = [tensor.clone() for tensor in batch.tensors]
                    self._watched.append((batch, skipped))
                if any(tensor.requires_grad for tensor in tensors_in(output)):
                    raise Bypass("it reads a tensor that requires a gradient")
                trace.check_left_behind(1, output, self.part.modules)
                if random_state(self.devices) != before:
                    raise Uncacheable(DRAWS_NUMBERS)
            except Bypass as fault:
                faults.append(fault.with_traceback(None))
            return output

        self.returned.append(self.part.layers.run(self.forward, self.part.depth, around))
        if faults:
            raise faults[0]

    @contextlib.contextmanager
    def in_private(self, module: nn.Module) -> Iterator[None]:
        """For the cache's own runs, of which the caller must find no sign."""
        has_grad = torch.is_grad_enabled()
        with keeping_attributes(module.modules()), keeping_random_states(*self.devices):
            # Inference mode would change the names of the operations.
            with torch.inference_mode(False), torch.set_grad_enabled(has_grad):
                yield

    def run(self, tensors: list[Tensor], trace: Trace | None = None) -> Result:
        """Compute the cached layers for these tensors, which it takes out of the list."""
        skipped: dict[int, Skipped] = {}
        outputs, before, mask = [], random_state(self.devices), self.mask_in(tensors)
        size = len(tensors[self.inputs.is_batched.index(True)])

        def around(number: int, forward: Bound) -> Any:
            if trace:
                trace.start = len(trace.operations) + 1
            output = forward()
            if trace:
                since, trace.start = trace.start, 1
                trace.check_left_behind(since, output, self.part.modules)
            if number == self.part.depth - 1:
                outputs.append(output)
                raise _Reached
            skipped[number] = Skipped(output)
            return output

        args, kwargs = fill(self.inputs.outline, tensors)
        outline = repr(self.inputs.outline)
        tensors.clear()
        try:
            with trace or contextlib.nullcontext(), contextlib.suppress(_Reached):
                forward = functools.partial(
                    self.forward.func, *args, **self.forward.keywords | kwargs
                )
                self.part.layers.run(forward, self.part.depth, around)
        except Bypass:
            raise
        except Exception as error:
            raise Uncacheable(
                f"it raises {type(error).__name__} for a part of the batch. Cache a part whose "
                "tensor arguments have the batch as their first dimension"
            ) from error
        if random_state(self.devices) != before:
            raise Uncacheable(DRAWS_NUMBERS)
        if not outputs:
            raise Uncacheable("it does not call its last frozen layer. Name layers that all run")
        if trace:
            if repr(Batch((args, kwargs), "arguments have").outline) != outline:
                raise Uncacheable("it changes its arguments. Have it work on a copy")
            del args, kwargs, forward
            trace.check_left_behind(0, outputs, self.part.modules)
        output = self._output(outputs.pop(), size, mask)
        return Result(Layout(output), output.rows(mask), skipped)

    def _output(self, value: Any, size: int, mask: Tensor | None) -> Batch:
        output = Batch(value, "output has")
        if any(tensor.requires_grad for tensor in output.tensors):
            raise Bypass("its output requires a gradient")
        if output.size != size or not all(output.is_batched):
            raise Uncacheable(
                "its output is not made of tensors that have the batch as their first dimension. "
                "Cache a part whose output is, without a loss or a squeeze() of the batch"
            )
        output.follow(mask, self._unpadded)
        return output

    def compute(self, samples: list[int], like: Result) -> dict[int, bytes]:
        """The bytes of these samples, or of all if the caller's own call has given them."""
        if self._watched:
            output, skipped = self._watched.pop()
            output.is_padded = [False] * len(output.tensors)
            output.follow(self.mask, self._unpadded)  # the kept sample has shown a second length
            return dict(
                enumerate(_rows(Result(Layout(output), output.rows(self.mask), skipped), like))
            )
        return dict(zip(samples, _rows(self.run(self.inputs.take(samples)), like)))

    def check(self, rows: dict[int, bytes], like: Result, epsilon: float) -> None:
        """Compute a few samples in other company, and one without its padding, and compare."""
        others = [i for i in range(self.inputs.size) if i != self._shortest]
        random.Random(self.samples[0]).shuffle(others)
        # Equal samples come last, since they can show no mixing.
        distinct = {self.samples[i]: i for i in [*others, self._shortest]}.values()
        chosen = list(dict.fromkeys([self._shortest, *distinct, *others]))[:_CHECKED_SAMPLES]
        trials: list[tuple[list[int], int | None, str]] = [
            (half, None, _MIXES) for half in (chosen[::2], chosen[1::2]) if half and others
        ]
        if self.is_padded:
            trials.append((chosen[:1], self.lengths[self._shortest], _READS_PADDING))
        for samples, length, fault in trials:
            ours = _rows(self.run(self.inputs.take(samples, length)), like)
            mask = None if self.mask is None else self.mask[samples]
            if not like.layout.agree(ours, [rows[i] for i in samples], mask, epsilon):
                raise Uncacheable(fault)

    def serve(self, rows: dict[int, bytes], like: Result) -> tuple[Any, bool]:
        """Call the module without its cached layers. Also says if they had to run after all."""
        output = like.layout.output([rows[i] for i in range(len(rows))], self.mask)
        deferred: list[weakref.ref[Deferred]] = []
        is_live = False

        def around(number: int, forward: Bound) -> Any:
            nonlocal is_live
            # With check=False, no run has looked at what comes before the layers.
            is_live |= any(tensor.requires_grad for tensor in inputs_of(forward))
            if is_live or (number not in like.skipped and number < self.part.depth - 1):
                return forward()
            if number not in like.skipped:
                return output
            call = Deferred(forward, (self.devices or [torch.device("cpu")])[0], ran)
            deferred.append(weakref.ref(call))
            return call.output(like.skipped[number])

        ran: list[bool] = []
        result = self.part.layers.run(self.forward, self.part.depth, around)
        for ref in deferred:  # the weights may have changed by the time that the caller reads them
            if call := ref():
                call.run_if_wanted()
        return result, is_live or 0 < len(deferred) == len(ran)


_MIXES = (
    "a sample that was computed again gave another output. It mixes the samples of a batch. Cache "
    "a part that treats each sample alone, with the batch as the first dimension"
)
_READS_PADDING = "a sample gives another output without its padding. Leave out mask="


def _rows(result: Result, like: Result) -> list[bytes]:
    if result.form() != like.form():
        raise Uncacheable(
            "the shapes, the numbers or the strings in its output depend on the batch. Cache a "
            "part that gives tensors of one shape for all samples of one shape"
        )
    return result.rows
