"""Identifying a module: reading its tensors, and running one stored input to see what it does.

That input is the *kept sample*. It runs under a trace, which records its operations.

A stored output is right only for the weights and the code that computed it. So its key is built up
from hashes, each of which covers more::

    input_key      the arguments apart from their samples, and autocast's dtypes
    module_hash    the module's own tensors and plain attributes, and torch's version
    run_key        input_key, module_hash, the kept sample's operations and the tensors they read
    Identity.key   run_key and the kept sample's output
    a sample's key Identity.key and the sample's own values, which are its *fingerprint*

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
from .module_state import ModuleState
from .outputs import OutputForm
from .products import MatmulMemo
from .reasons import Bypass, BypassWithWarning
from .rounding import coarsest_epsilon
from .runs import run_cached_layers_on
from .store import Store
from .trace import Trace
from .trusted import TrustedWeights

#: After this many versions of a module without a hit, the cache stores nothing until one lasts.
_MAX_VERSIONS = 8


class Identity(NamedTuple):
    """What a module computes for one kind of input."""

    #: A hash of the module's own tensors and attributes.
    module_hash: bytes
    #: A hash of all that the outputs depend on, apart from the samples.
    key: bytes
    #: The nesting, shapes and dtypes of the output.
    output_form: OutputForm
    #: The machine epsilon of the arithmetic that the module uses.
    epsilon: float

    def sample_keys(self, fingerprints: list[bytes]) -> list[bytes]:
        """The keys under which the outputs of these samples are stored."""
        return [hash_of(self.key, fingerprint) for fingerprint in fingerprints]


class _TracedRun(NamedTuple):
    """What a run of the kept sample has shown."""

    trace: Trace
    mask: Mask
    form: OutputForm
    #: The bytes of the kept sample's output.
    output: bytes
    module_hash: bytes


class Identifier:
    """Works out the `Identity` of one cache's module."""

    def __init__(self, store: Store, *, check: bool) -> None:
        self._store = store
        #: With `check=False`, the user promises that the module will not change while it is frozen.
        self._trusts_weights = not check
        #: The results of the kept sample's matrix products, which make its next run quicker. With
        #: `check=False` the kept sample seldom runs, so no results are kept.
        self.matmul_memo = MatmulMemo(cache_bytes=store.max_bytes if check else 0)
        self.trusted_weights = TrustedWeights()
        self._recent_versions = _RecentVersions()

    def reset_count_of_weight_changes(self) -> None:
        """Forget how often the module has changed, so that those changes cause no `Bypass`."""
        self._recent_versions.clear()

    def identify(self, call: Call, input_key: bytes, state: ModuleState) -> Identity:
        """Work out the module's identity, by hashing its `state` and running the kept sample."""
        _require_readable(state.tensors)
        # `hashes` collects the hash of each tensor that is read below, so that none is read twice.
        # Tensors on an accelerator are left until the kept sample has run. Their hashes and its
        # output then come to the CPU in one transfer.
        hashes = TensorHashes()
        hashes.add(tensor for tensor in state.tensors if tensor.is_cpu)
        run = self._trace_unless_module_keeps_changing(call, input_key, state, hashes)

        # If the module has changed, free the results of the products with its old weights.
        self.matmul_memo.clear_if_changed(run.module_hash)
        if self._trusts_weights:
            # With `check=False`, the cache reuses this identity until a weight that was hashed here
            # is unfrozen. So record which tensors were hashed.
            self.trusted_weights.add(hashes, call)
        run_key = _run_key(run, input_key, hashes)
        # The machine epsilon of the least precise arithmetic in the run.
        epsilon = coarsest_epsilon(run.trace, on_accelerator=bool(call.accelerators_in_use))
        # The key includes the output, because the trace does not see kernels from outside torch.
        output = self._reuse_or_store_output(run, run_key, epsilon)
        return Identity(run.module_hash, hash_of(run_key, output), run.form, epsilon)

    def _trace_unless_module_keeps_changing(
        self, call: Call, input_key: bytes, state: ModuleState, hashes: TensorHashes
    ) -> _TracedRun:
        """Run the kept sample, or raise a `Bypass` if the module changes too often to be cached."""
        versions = self._recent_versions
        if versions.are_too_many():
            # A bypass is likely, so decide on it first, and avoid a needless run of the sample.
            versions.count_call_or_bypass(state.compute_hash(hashes))
            return self._trace_kept_sample(call, input_key, state, hashes)
        # A bypass is unlikely, so run first. The run fetches the module's hash together with its
        # output, whereas hashing first would make the CPU wait for an accelerator twice.
        run = self._trace_kept_sample(call, input_key, state, hashes)
        versions.count_call_or_bypass(run.module_hash)
        return run

    def _trace_kept_sample(
        self, call: Call, input_key: bytes, state: ModuleState, hashes: TensorHashes
    ) -> _TracedRun:
        """Run the kept sample under a trace, and return what the run did and what it gave.

        This also adds to `hashes` the module's own tensors, and the trace's `outside_tensors`.
        Those are the tensors that the run read but neither made nor got as inputs, such as weights.
        """
        sample = self._load_or_keep_sample(call, input_key, state, hashes)
        mask = call.mask_of(sample)  # true at the sample's tokens, and false at its padding
        sample = [to_device(kept, given.device) for kept, given in zip(sample, call.inputs.tensors)]
        # The trace runs each operator through the memo, which may reuse an earlier matrix product.
        # The memo recognises a weight by its entry in `hashes`.
        trace = Trace(sample, run_operator=partial(self.matmul_memo.run_or_reuse, hashes))
        # `run_cached_layers_on` empties `sample`, and refuses the module if an input is still alive
        # after that. So keep no other strong reference to the inputs. The trace's are weak.
        output = run_cached_layers_on(call, sample, mask, trace)

        # Hash the tensors and bring the output to the CPU, both in one transfer.
        all_tensors = [*state.tensors, *trace.outside_tensors.values()]
        output_on_cpu = hashes.add_and_fetch(all_tensors, to_fetch=output.batch.tensors)
        # `encode` gives the output's bytes for each sample, and this batch has just one sample.
        (encoded,) = output.batch.encode(mask, output_on_cpu)
        return _TracedRun(trace, mask, output.form, encoded, state.compute_hash(hashes))

    def _load_or_keep_sample(
        self, call: Call, input_key: bytes, state: ModuleState, hashes: TensorHashes
    ) -> list[Tensor]:
        """Load the kept sample for `input_key`. If there is none, first store one from `call`."""
        saved = self._store.read_one(input_key)
        if saved is None:
            offered = _save_shortest_sample(call)
            # The store needs the module's hash to make room: it deletes entries with other hashes.
            self._store.write_kept_sample(state.compute_hash(hashes), input_key, offered)
            saved = self._store.read_one(input_key)  # another rank may have stored its own first
        if saved is None:  # the store had no room for the sample
            raise Bypass("it is full")
        tensors: list[Tensor] = torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)
        return tensors

    def _reuse_or_store_output(self, run: _TracedRun, run_key: bytes, epsilon: float) -> bytes:
        """Return the kept sample's stored output if this run's differs from it only by rounding.

        Otherwise store this run's output and return that. The result is hashed into the key of
        every sample, and a mere rounding error must not change those keys.
        """
        stored = self._store.read_one(run_key)
        if stored is not None and run.form.are_close([run.output], [stored], run.mask, epsilon):
            return stored
        self._store.write(run.module_hash, {run_key: run.output})
        return run.output


def _run_key(run: _TracedRun, input_key: bytes, hashes: TensorHashes) -> bytes:
    """A hash of the module, the kind of input, and all that the kept sample's run did and read."""
    hashes_of_tensors_read = [hashes[tensor] for tensor in run.trace.outside_tensors.values()]
    return hash_of(
        run.module_hash, input_key, run.form.hash, run.trace.operations, *hashes_of_tensors_read
    )


def _require_readable(tensors: list[Tensor]) -> None:
    """Raise if the values of one of these tensors are not all here to be hashed."""
    for tensor in tensors:
        # An engine is a library such as DeepSpeed or FSDP1, which keeps its own copy of a weight.
        if tensor.is_meta or is_sharded(tensor) or engine_that_took_over(tensor):
            raise BypassWithWarning(why.SHARDED_OR_OFFLOADED)


def _save_shortest_sample(call: Call) -> bytes:
    """The inputs of a call's shortest sample, as `torch.save` writes them.

    If the sample has padding, one position of it stays. Without any padding, the module might skip
    its code for the mask, and the trace would not record that code.
    """
    tensors = call.inputs.copy_samples([call.shortest_sample], max_length=call.shortest_length + 1)
    file = io.BytesIO()
    torch.save(tensors, file)
    return file.getvalue()


class _RecentVersions:
    """The latest versions of a module since the last hit, to notice one that keeps changing.

    A *version* is one value of the hash of its weights and attributes. A teacher that is averaged
    after each step has a new one in each step, and storing its outputs would be wasted.
    """

    def __init__(self) -> None:
        #: The number of calls of each version, in the order in which the versions first came.
        self._calls: collections.Counter[bytes] = collections.Counter()

    def clear(self) -> None:
        self._calls.clear()

    def are_too_many(self) -> bool:
        return len(self._calls) >= _MAX_VERSIONS

    def count_call_or_bypass(self, version: bytes) -> None:
        """Count a call of this version, and raise a `Bypass` if the version is not likely to last.

        Once `_MAX_VERSIONS` other versions have gone by without a hit, this version has to outlast
        the previous version before it is cached. If the weights have been changing after every 3
        calls, a 4th call of this version suggests that they have settled.
        """
        self._calls[version] += 1
        other_versions = [one for one in self._calls if one != version]
        if len(other_versions) < _MAX_VERSIONS:
            return
        self._forget_oldest_if_surplus(other_versions)
        previous = other_versions[-1]
        has_outlasted_previous = self._calls[version] > self._calls[previous]
        if not has_outlasted_previous:
            raise Bypass("its weights or attributes keep changing")

    def _forget_oldest_if_surplus(self, other_versions: list[bytes]) -> None:
        """Keep the counts of only `_MAX_VERSIONS` versions besides the current version."""
        if len(other_versions) > _MAX_VERSIONS:
            del self._calls[other_versions[0]]
