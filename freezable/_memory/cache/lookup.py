"""Finding a call's samples: identifying the module, looking up, and computing what is missing.

A *sample* is one index of a batch, and its *fingerprint* is bytes that tell it from any other. Its
output is stored under a hash of that and of the module's *identity*, which is all else that the
output depends on. A *hit* is a sample that comes from the store. A *form* is an output's nesting,
shapes and dtypes.

The *real call* is the one that the user asked for, unlike the runs that the cache makes for itself.
A *check* computes a few samples again in other batches, to see whether the module mixes them. The
first batch with a new *trait*, such as having padding, gets one.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._errors import FreezableError, warn_once
from ..._torch.tensors import tensors_in
from . import reasons as why
from .batches import unusual_stride_order
from .call import Call
from .checks import Trait, check_samples, is_routine_check_due, traits_of
from .fingerprints import fingerprint_samples
from .hashing import hash_of
from .identity import State, require_skippable_hooks
from .kept_sample import Identifier, Identity
from .outputs import OutputForm
from .reasons import Bypass, BypassWithWarning, PermanentBypass
from .runs import OutputsBySample, compute_samples, encode_real_output, isolated, make_real_call
from .store import Store


class Answer(NamedTuple):
    """What the last cached layer gives for a call."""

    form: OutputForm
    #: None if the real call has been made, and nothing remains to be served.
    output: Any
    hits: int


class _Samples(NamedTuple):
    """The outputs of all the samples of a call, of which `hits` came from the store."""

    form: OutputForm
    outputs: OutputsBySample
    hits: int


@dataclasses.dataclass
class _Kind:
    """What is known of the calls that differ only in their samples and their padded length."""

    #: A hash of what their arguments have in common.
    input_key: bytes
    #: How many of them have run the module. While it is 0, the next one makes the real call.
    call_count: int = 0
    checked_traits: frozenset[Trait] = frozenset()
    #: With `check=False`, the identity is worked out once and kept here. Otherwise it stays None.
    trusted_identity: Identity | None = None


class _Query(NamedTuple):
    """A call, with what it takes to look its samples up."""

    call: Call
    kind: _Kind
    fingerprints: list[bytes]
    #: The traits of its batch that no check has covered yet.
    unchecked_traits: set[Trait]
    #: That of `kind`, as it was when the call began.
    trusted_identity: Identity | None


class Lookup:
    """One cache's store, with what it has learned about the module."""

    def __init__(self, store: Store, *, check: bool) -> None:
        self.store = store
        self._check = check
        self._identifier = Identifier(store, check=check)
        self._trusted_weights = self._identifier.trusted_weights
        self._kinds: dict[object, _Kind] = {}
        #: The reason for each arrangement of arguments that has met a `PermanentBypass`.
        self._refusals: dict[bytes, str] = {}

    def close(self) -> None:
        """Free the memory, and close the file if there is one."""
        self._identifier.matmul_memo.clear()
        self.store.close()

    def distrust_if_unfrozen(self, module: nn.Module) -> None:
        """With `check=False`, have the module identified anew if one of its weights may train.

        That option promises that nothing changes, but only until something is unfrozen.
        """
        if self._trusted_weights.is_any_unfrozen(module):
            self._trusted_weights.clear()
            for kind in self._kinds.values():
                kind.trusted_identity = None

    def answer(self, call: Call) -> Answer:
        """Look up or compute each sample of a call. Raises a `Bypass` if that cannot be done."""
        arrangement = _arrangement_of(call)
        if arrangement in self._refusals:
            raise BypassWithWarning(self._refusals[arrangement])
        if call.has_padding and call.padding.is_read_by_loss:
            raise BypassWithWarning(why.LOSS_READS_PADDING)
        require_skippable_hooks(_inner_modules_of_a_run(call))

        try:
            samples = self._get_samples(self._make_query(call))
        except PermanentBypass as reason:
            self._refusals[arrangement] = str(reason)
            raise
        output = None if call.has_real_result else _output_to_serve(call, samples)
        return Answer(samples.form, output, samples.hits)

    def _make_query(self, call: Call) -> _Query:
        input_key = _input_key(call)
        # What comes before the layers may depend on the mode. Identifying the module shows that,
        # but with `check=False` it is done once for each kind, so each mode is a kind of its own.
        mode = None if self._check else call.root.training
        kind_key = (input_key, call.layers.cached_count, mode)
        kind = self._kinds.setdefault(kind_key, _Kind(input_key))
        fingerprints = fingerprint_samples(call)
        unchecked_traits = traits_of(call, fingerprints) - kind.checked_traits
        return _Query(call, kind, fingerprints, unchecked_traits, kind.trusted_identity)

    def _get_samples(self, query: _Query) -> _Samples:
        """The output of each sample of a call, from the store where possible."""
        stored = self._read_without_running(query)
        if stored is not None:
            return stored
        self._require_weights(query.call)
        real_output = None
        if query.kind.call_count == 0:  # the real forward pass builds any lazy buffers
            real_output = self._make_first_call(query.call)
        query.kind.call_count += 1
        return self._read_and_compute(query, real_output)

    def _read_without_running(self, query: _Query) -> _Samples | None:
        """With `check=False`, the samples of a batch that is all in the store. Otherwise None."""
        identity = query.trusted_identity
        if identity is None:
            return None
        found = self.store.read(identity.sample_keys(query.fingerprints))
        should_run = bool(query.unchecked_traits) or _needs_true_padding(query.call, identity.form)
        if len(found) < len(query.fingerprints):
            return None
        # Once the weights have gone nothing can run, and the stored outputs have to do.
        if should_run and not self._trusted_weights.have_moved_away(query.call):
            return None
        return _Samples(identity.form, found, hits=len(found))

    def _require_weights(self, call: Call) -> None:
        """Raise if the user has moved the weights away, as `check=False` allows."""
        if not self._trusted_weights.is_empty() and self._trusted_weights.have_moved_away(call):
            raise FreezableError(
                f"A sample is not in the cache of this {type(call.root).__name__}, whose weights "
                "have left the device. Bring them back, or run every sample before you move them."
            )

    def _make_first_call(self, call: Call) -> Any | None:
        """As `make_real_call`, but this explains a failure that comes from the meta device."""
        try:
            return make_real_call(call)
        except Bypass as reason:
            if not _has_failed_for_meta_weights(call):
                raise
            if self._check:
                raise BypassWithWarning(why.WEIGHTS_ON_META) from reason
            error_of_forward = reason.__cause__  # None if `forward` has returned meta tensors
            raise FreezableError(
                f"This {type(call.root).__name__} is on the meta device, but the first call "
                "needs the weights, to tell which entries are theirs. Move them after that call."
            ) from error_of_forward

    def _read_and_compute(self, query: _Query, real_output: Any | None) -> _Samples:
        """Identify the module, read what is stored, compute the rest, check it, and store it.

        `real_output` is the last cached layer's output, if the real call has just given it.
        """
        call, kind = query.call, query.kind
        state = State(call.cached_modules)
        with isolated(call):
            identity = query.trusted_identity
            if identity is None:
                identity = self._identifier.identify(call, kind.input_key, state)
            keys = identity.sample_keys(query.fingerprints)
            found = self.store.read(keys)
            computed = _compute_what_is_needed(query, identity.form, found, real_output)
            outputs = found | computed
            if query.unchecked_traits or is_routine_check_due(kind.call_count):
                check_samples(call, keys, outputs, identity)
            _require_unchanged(query, state)

        hits = len(outputs) - len(computed)
        self._note_success(query, identity, hits)
        new_entries = {keys[i]: output for i, output in computed.items() if i not in found}
        self._write_or_warn(identity.module_hash, new_entries)
        return _Samples(identity.form, outputs, hits)

    def _note_success(self, query: _Query, identity: Identity, hits: int) -> None:
        """Remember what a call has proved, so that later ones need not prove it again."""
        query.kind.checked_traits |= query.unchecked_traits
        if not self._check:
            query.kind.trusted_identity = identity
        if hits:  # the weights last long enough to be worth caching
            self._identifier.versions.clear()

    def _write_or_warn(self, module_hash: bytes, entries: dict[bytes, bytes]) -> None:
        try:
            self.store.write(module_hash, entries)
        except BypassWithWarning as reason:  # the samples are computed, so the call can be served
            warn_once([self], "write", f"cache_outputs cannot store samples, because {reason}.")


def _arrangement_of(call: Call) -> bytes:
    """A hash of how a call's arguments are arranged, whatever the shapes and values of tensors."""
    inputs = call.inputs
    return hash_of(call.layers.cached_count, inputs.outline, inputs.is_batched, inputs.is_padded)


def _inner_modules_of_a_run(call: Call) -> list[nn.Module]:
    """The cached modules and those before them, without the root, whose hooks always run."""
    first_cached = call.cached_modules[0]
    before = itertools.takewhile(lambda module: module is not first_cached, call.root.modules())
    _root, *inner = [*before, *call.cached_modules]
    return inner


def _input_key(call: Call) -> bytes:
    """A hash of the arguments without their samples, their memory layouts and autocast's dtypes."""
    device_types = sorted({"cpu", *(device.type for device in call.accelerators)})
    autocast_dtypes = [
        torch.get_autocast_dtype(one) for one in device_types if torch.is_autocast_enabled(one)
    ]
    stride_orders = [unusual_stride_order(tensor) for tensor in call.inputs.tensors]
    return hash_of(call.inputs.hash_without_samples(), stride_orders, autocast_dtypes)


def _has_failed_for_meta_weights(call: Call) -> bool:
    """Whether weights are on the meta device, and the real call has raised or given meta tensors.

    Such weights are no fault in themselves, since hooks may fetch their values.
    """
    if "meta" not in call.weight_device_types():
        return False
    if not call.has_real_result:
        return True
    return any(tensor.is_meta for tensor in tensors_in(call.real_result))


def _compute_what_is_needed(
    query: _Query, form: OutputForm, found: OutputsBySample, real_output: Any | None
) -> OutputsBySample:
    """The outputs of the samples that were not found, or of all if stored ones will not do."""
    call = query.call
    all_samples = list(range(call.inputs.size))
    missing = [i for i in all_samples if i not in found]
    # A check for mixing needs outputs from this very batch. One for padding can use stored ones.
    will_check_mixing = bool(query.unchecked_traits - {Trait.TRAILING_PADDING})
    needs_whole_batch = will_check_mixing or _needs_true_padding(call, form)

    runs_only_for_padding = needs_whole_batch and not will_check_mixing and not missing
    if runs_only_for_padding:
        call.padding.count_lost_hit()
    if real_output is not None:  # the real call has computed them all already
        return encode_real_output(call, real_output, form)
    return compute_samples(call, all_samples if needs_whole_batch else missing, form)


def _needs_true_padding(call: Call, form: OutputForm) -> bool:
    """Whether the batch must be computed, since the loss may yet prove to read masked positions.

    Stored outputs would have zeros there, in place of the true values.
    """
    if not call.has_padding:
        return False
    # Only a gradient shows what the loss reads, so there is no use in waiting unless one can come.
    padding_can_have_gradient = any(
        tensor.is_padded and tensor.dtype.is_floating_point for tensor in form.tensors
    )
    return padding_can_have_gradient and call.padding.awaits_first_gradient(call.root)


def _require_unchanged(query: _Query, before: State) -> None:
    """Raise a `Bypass` if the cache's own runs have changed an attribute of a cached module."""
    if before.equals(State(query.call.cached_modules)):
        return
    # It may only have to build a lazy buffer for a new input. So have the next call be a real one.
    query.kind.call_count = 0
    raise query.call.permanent_if_real_call_worked(why.CHANGES_ITSELF)


def _output_to_serve(call: Call, samples: _Samples) -> Any:
    """The last cached layer's output for the whole batch, with a watch on its gradients."""
    if call.output_with_true_padding is not None:
        output = call.output_with_true_padding
        return call.padding.with_gradient_watch(output, call.mask, is_zero_padded=False)
    in_order = [samples.outputs[i] for i in range(call.inputs.size)]
    output = samples.form.assemble(in_order, call.mask)
    return call.padding.with_gradient_watch(output, call.mask, is_zero_padded=True)
