"""Identifying a module: reading its tensors, and running one stored input to see what it does.

That input is the *kept sample*. It runs under a trace, which records its operations.

A stored output is right only for the weights and the code that computed it. So its key is built up
from hashes, each of which covers more::

    input_key      the arguments apart from their samples, and autocast's dtypes
    module_hash    the module's own tensors and plain attributes, and torch's version
    run_key        both of those, with the kept sample's operations and the tensors that they read
    Identity.key   that, with the kept sample's output
    a sample's key that, with the sample's own values, which are its *fingerprint*

After any change the old entries are simply not found, and they are deleted when the store is full.
A *hit* is a sample that is found.
"""

import collections
import io
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch.private.fsdp import is_sharded
from ..._torch.tensors import engine_that_took_over
from ..transfers import to_device
from . import reasons as why
from .batches import Mask
from .call import Call
from .hashing import TensorHashes, hash_of
from .identity import State
from .outputs import OutputForm
from .products import MatmulMemo
from .reasons import Bypass, BypassWithWarning
from .rounding import coarsest_epsilon
from .runs import make_own_run
from .store import Store
from .trace import Trace
from .trusted import TrustedWeights

#: After this many versions of a module without a hit, the cache stores nothing until one lasts.
_MAX_VERSIONS = 8


class Identity(NamedTuple):
    """What a module computes for one kind of input."""

    #: A hash of its own tensors and attributes.
    module_hash: bytes
    #: A hash of all that its outputs depend on, apart from the samples.
    key: bytes
    #: The nesting, shapes and dtypes of its output.
    form: OutputForm
    #: The machine epsilon of the arithmetic that it uses.
    epsilon: float

    def sample_keys(self, fingerprints: list[bytes]) -> list[bytes]:
        """The keys under which the outputs of these samples are stored."""
        return [hash_of(self.key, fingerprint) for fingerprint in fingerprints]


class _TracedRun(NamedTuple):
    """What a run of the kept sample has shown."""

    trace: Trace
    mask: Mask
    form: OutputForm
    #: The bytes of its output.
    output: bytes


class Identifier:
    """Works out the `Identity` of one cache's module."""

    def __init__(self, store: Store, *, check: bool) -> None:
        self._store = store
        self._check = check
        #: With `check=False` the kept sample seldom runs, so the memo gets no room.
        self.matmul_memo = MatmulMemo(cache_bytes=store.max_bytes if check else 0)
        self.trusted_weights = TrustedWeights()
        self.versions = RecentVersions()

    def identify(self, call: Call, input_key: bytes, state: State) -> Identity:
        """Hash the tensors and attributes in `state`, and see what the kept sample does."""
        _require_readable(state.tensors)
        hashes = TensorHashes()
        # A device's checksums are fetched later, together with the kept sample's output.
        hashes.add(tensor for tensor in state.tensors if tensor.is_cpu)
        # If the run would probably be in vain, it is better to decide before it than after.
        admit_before_run = self.versions.are_too_many()
        if admit_before_run:
            self.versions.admit_or_bypass(state.compute_hash(hashes))
        run = self._trace_kept_sample(call, input_key, state, hashes)
        module_hash = state.compute_hash(hashes)
        if not admit_before_run:
            self.versions.admit_or_bypass(module_hash)

        self.matmul_memo.clear_if_changed(module_hash)
        if not self._check:  # later calls reuse this identity, so note what it rests on
            self.trusted_weights.add(hashes, call)
        outside_hashes = [hashes[tensor] for tensor in run.trace.outside_tensors.values()]
        run_key = hash_of(
            module_hash, input_key, run.form.hash, run.trace.operations, *outside_hashes
        )
        epsilon = coarsest_epsilon(run.trace, on_accelerator=bool(call.accelerators))
        # A kernel from outside torch shows only in the output, which is therefore in the key too.
        output = self._settle_reference_output(run, run_key, module_hash, epsilon)
        return Identity(module_hash, hash_of(run_key, output), run.form, epsilon)

    def _trace_kept_sample(
        self, call: Call, input_key: bytes, state: State, hashes: TensorHashes
    ) -> _TracedRun:
        """Run the kept sample. After that, `hashes` has all of `state` and all that was read."""
        sample = self._load_or_keep_sample(call, input_key, state, hashes)
        mask = call.mask_of(sample)
        # No other list may hold these tensors, or the trace would find that they were left behind.
        sample = [to_device(kept, given.device) for kept, given in zip(sample, call.inputs.tensors)]
        trace = Trace(sample, run_operator=partial(self.matmul_memo.run_or_reuse, hashes))
        output = make_own_run(call, sample, mask, trace)

        all_tensors = [*state.tensors, *trace.outside_tensors.values()]
        host_copies = hashes.add(all_tensors, also_fetch=output.batch.tensors)
        (encoded,) = output.batch.encode(mask, host_copies)
        return _TracedRun(trace, mask, output.form, encoded)

    def _load_or_keep_sample(
        self, call: Call, input_key: bytes, state: State, hashes: TensorHashes
    ) -> list[Tensor]:
        """The kept sample for this kind of input. If there is none, this call provides it."""
        saved = self._store.read_one(input_key)
        if saved is None:
            offered = _save_shortest_sample(call)
            self._store.write_kept_sample(state.compute_hash(hashes), input_key, offered)
            saved = self._store.read_one(input_key)  # another rank may have been first
        if saved is None:
            raise Bypass("it is full")
        tensors: list[Tensor] = torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)
        return tensors

    def _settle_reference_output(
        self, run: _TracedRun, run_key: bytes, module_hash: bytes, epsilon: float
    ) -> bytes:
        """The kept sample's output as the key has it, which rounding alone must not change.

        So the stored one counts while the run's is close to it. Otherwise the run's replaces it.
        """
        stored = self._store.read_one(run_key)
        if stored is not None and run.form.are_close([run.output], [stored], run.mask, epsilon):
            return stored
        self._store.write(module_hash, {run_key: run.output})
        return run.output


def _require_readable(tensors: list[Tensor]) -> None:
    """Raise if the values of one of these tensors are not all here to be hashed."""
    if any(one.is_meta or is_sharded(one) or engine_that_took_over(one) for one in tensors):
        raise BypassWithWarning(why.SHARDED_OR_OFFLOADED)


def _save_shortest_sample(call: Call) -> bytes:
    """The inputs of a call's shortest sample, as `torch.save` writes them.

    One position of its padding stays, if it has any, so that the module has to use the mask.
    """
    tensors = call.inputs.copy_samples([call.shortest_sample], max_length=call.shortest_length + 1)
    file = io.BytesIO()
    torch.save(tensors, file)
    return file.getvalue()


class RecentVersions:
    """The latest versions of a module since the last hit, to notice one that keeps changing.

    A *version* is one value of the hash of its weights and attributes. A teacher that is averaged
    after each step has a new one in each step, and storing its outputs would be wasted.
    """

    def __init__(self) -> None:
        #: The number of calls of each, in the order in which they first came.
        self._calls: collections.Counter[bytes] = collections.Counter()

    def clear(self) -> None:
        self._calls.clear()

    def are_too_many(self) -> bool:
        return len(self._calls) >= _MAX_VERSIONS

    def admit_or_bypass(self, version: bytes) -> None:
        """Count a call of this version, and raise a `Bypass` if it is not likely to last.

        Once many others have gone by without a hit, it must outlast the newest of those.
        """
        self._calls[version] += 1
        others = [one for one in self._calls if one != version]
        if len(others) < _MAX_VERSIONS:
            return
        oldest, newest = others[0], others[-1]
        if len(others) > _MAX_VERSIONS:  # no more than that need be remembered
            del self._calls[oldest]
        if self._calls[version] <= self._calls[newest]:
            raise Bypass("its weights or attributes keep changing")
