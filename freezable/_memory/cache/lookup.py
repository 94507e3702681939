"""Finding a call's samples: identifying the module, looking up, and computing what is missing.

A *sample* is one index of a batch, and its *fingerprint* is bytes that tell it from any other. A
sample's output is stored under a hash of the fingerprint and of the module's *identity*, which is
all else that the output depends on. A *hit* is a sample that comes from the store. A *form* is an
output's nesting, shapes and dtypes.

The *real call* is the one that the user asked for, unlike the runs that the cache makes for itself.
A *check* computes a few samples again in other batches, to see whether the module mixes them. The
first batch with a new *trait*, such as having padding, gets a check.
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
from .kept_sample import Identifier, Identity
from .module_state import ModuleState, require_skippable_hooks
from .outputs import OutputForm
from .reasons import Bypass, BypassWithWarning, PermanentBypass
from .runs import (
    OutputsBySample,
    compute_samples,
    encode_real_output,
    make_real_call,
    undoing_side_effects,
)
from .store import Store


class Answer(NamedTuple):
    """What the last cached layer gives for a call."""

    output_form: OutputForm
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
    #: How many such calls have run the module. While this is 0, the lookup makes the real call.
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
    #: `kind.trusted_identity`, as it was when the call began.
    trusted_identity: Identity | None

    def will_check_mixing(self) -> bool:
        """Whether the batch has a new trait other than padding, and so may first show mixing."""
        return bool(self.unchecked_traits - {Trait.TRAILING_PADDING})


class Lookup:
    """One cache's store, with what it has learned about the module."""

    def __init__(self, store: Store, *, check: bool) -> None:
        self.store = store
        #: With `check=False`, the module is identified once for each kind of call, not every time.
        self._trusts_weights = not check
        self._identifier = Identifier(store, check=check)
        #: With `check=False`, the identifier adds to this the weights that it has hashed. They are
        #: then *trusted*: the cache assumes that they do not change. Otherwise this stays empty.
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
        self._require_cacheable(call, arrangement)
        try:
            samples = self._get_samples(self._make_query(call))
        except PermanentBypass as reason:
            self._refusals[arrangement] = str(reason)
            raise
        # For a new kind of call, `_get_samples` makes the real call and puts its result on `call`.
        output = None if call.has_real_result else _output_to_serve(call, samples)
        return Answer(samples.form, output, samples.hits)

    def _require_cacheable(self, call: Call, arrangement: bytes) -> None:
        """Raise a `Bypass` for any reason that is known before the module runs.

        - An earlier call with the same arrangement of arguments raised a `PermanentBypass`.
        - The batch has padding, and the loss is known to read masked positions, which are not kept.
        - A module has a forward hook that a hit must not skip, or that a check must not repeat.
        """
        if arrangement in self._refusals:
            raise BypassWithWarning(self._refusals[arrangement])
        if call.has_padding and call.padding.is_read_by_loss:
            raise BypassWithWarning(why.LOSS_READS_PADDING)
        require_skippable_hooks(_inner_modules_of_a_run(call))

    def _find_or_add_kind(self, call: Call) -> _Kind:
        """The kind that this call belongs to.

        With `check=False`, a kind keeps one identity for all its calls. Training mode and eval mode
        then get separate kinds, because with `layers=`, the root module's work before the cached
        layers may depend on the mode. With `check=True`, each call identifies the module anew.
        """
        input_key = _input_key(call)
        mode = call.root.training if self._trusts_weights else None
        kind_key = (input_key, call.layers.cached_count, mode)
        return self._kinds.setdefault(kind_key, _Kind(input_key))

    def _make_query(self, call: Call) -> _Query:
        kind = self._find_or_add_kind(call)
        fingerprints = fingerprint_samples(call)
        unchecked_traits = traits_of(call, fingerprints) - kind.checked_traits
        return _Query(call, kind, fingerprints, unchecked_traits, kind.trusted_identity)

    def _get_samples(self, query: _Query) -> _Samples:
        """The output of each sample of a call, from the store where possible."""
        stored = self._read_without_running(query)
        if stored is not None:
            return stored
        self._require_weights(query.call)
        return self._read_and_compute(query)

    def _read_without_running(self, query: _Query) -> _Samples | None:
        """With `check=False`, the samples of a batch that is all in the store. Otherwise None.

        A stored batch may still need a run of the module, for a check or for the values at padded
        positions. The result is then None too, unless the module cannot run because the user has
        moved its weights off the device. In that case the stored outputs are returned anyway.
        """
        call, identity = query.call, query.trusted_identity
        if identity is None:
            return None
        found = self.store.read(identity.sample_keys(query.fingerprints))
        if len(found) < len(query.fingerprints):
            return None
        form = identity.output_form
        should_run = bool(query.unchecked_traits) or _needs_computed_padding(call, form)
        if should_run and not self._trusted_weights.have_moved_away(call):
            return None
        return _Samples(form, found, hits=len(found))

    def _require_weights(self, call: Call) -> None:
        """Raise if the module cannot run, because its trusted weights have left the device.

        `check=False` lets the user move the weights away, but only stored samples work after that.
        """
        if not self._trusted_weights.is_empty() and self._trusted_weights.have_moved_away(call):
            raise FreezableError(
                f"A sample is not in the cache of this {type(call.root).__name__}, whose weights "
                "have left the device. Bring them back, or run every sample before you move them."
            )

    def _make_first_call(self, call: Call) -> Any | None:
        """Make the real call, and return a copy of the last cached layer's output.

        The result is None if that layer did not run, or if its output requires a gradient and so
        cannot be cached.

        `make_real_call` raises a `Bypass` if `forward` raises or its output cannot be stored. If
        weights on the meta device are the cause, the user gets a warning. With `check=False` the
        user gets an error instead, having probably moved the weights away too early.
        """
        try:
            return make_real_call(call)
        except Bypass as reason:
            if not _has_failed_for_meta_weights(call):
                raise
            if not self._trusts_weights:
                raise BypassWithWarning(why.WEIGHTS_ON_META) from reason
            error_of_forward = reason.__cause__  # None if `forward` has returned meta tensors
            raise FreezableError(
                f"This {type(call.root).__name__} is on the meta device, but the first call "
                "needs the weights, to tell which entries are theirs. Move them after that call."
            ) from error_of_forward

    def _read_and_compute(self, query: _Query) -> _Samples:
        """Identify the module, read what is stored, compute the rest, check it, and store it."""
        call, kind = query.call, query.kind
        # The first call of each kind is a real forward pass, which builds any lazy buffers.
        real_output = self._make_first_call(call) if kind.call_count == 0 else None
        kind.call_count += 1

        state_before = ModuleState(call.cached_modules)  # their tensors and plain attributes
        # Identifying, computing and checking all run the module in ways that the user did not ask
        # for. So undo any random draws and assignments afterwards.
        with undoing_side_effects(call):
            identity = query.trusted_identity
            if identity is None:
                identity = self._identifier.identify(call, kind.input_key, state_before)
            keys = identity.sample_keys(query.fingerprints)
            # `found`, `computed` and `outputs` map a sample's index in the batch to its output.
            found = self.store.read(keys)
            computed = _compute_what_is_needed(query, identity.output_form, found, real_output)
            del real_output  # it is as large as the batch's output, and the check needs the room
            outputs = found | computed
            if query.unchecked_traits or is_routine_check_due(kind.call_count):
                check_samples(call, keys, outputs, identity)
            _require_unchanged(query, state_before)  # now, since the undoing would hide a change

        hits = len(outputs) - len(computed)  # a sample that was found but computed anyway is no hit
        self._note_success(query, identity, hits)
        new_entries = {keys[i]: output for i, output in computed.items() if i not in found}
        self._write_or_warn(identity.module_hash, new_entries)
        return _Samples(identity.output_form, outputs, hits)

    def _note_success(self, query: _Query, identity: Identity, hits: int) -> None:
        """Remember what a call has proved, so that later calls need not prove it again."""
        query.kind.checked_traits |= query.unchecked_traits
        if self._trusts_weights:
            query.kind.trusted_identity = identity
        # The cache gives up on weights that change many times with no hit in between.
        if hits:
            self._identifier.reset_count_of_weight_changes()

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
    """The modules that the cache's own runs may call, apart from the root module.

    Such a run starts at the root and stops after the last cached layer. We take it to call
    the cached modules, and the modules that are registered before them, such as an embedding. The
    root's hooks need no check, because they run even on a hit.
    """
    first_cached = call.cached_modules[0]
    before = itertools.takewhile(lambda module: module is not first_cached, call.root.modules())
    # The root comes first in `before`, or in `cached_modules` if the root is cached whole.
    _root, *inner = [*before, *call.cached_modules]
    return inner


def _input_key(call: Call) -> bytes:
    """A hash of autocast's dtypes, the memory layouts, and all of the arguments but the samples."""
    device_types = sorted({"cpu", *(device.type for device in call.accelerators_in_use)})
    autocast_dtypes = [
        torch.get_autocast_dtype(one) for one in device_types if torch.is_autocast_enabled(one)
    ]
    stride_orders = [unusual_stride_order(tensor) for tensor in call.inputs.tensors]
    return hash_of(call.inputs.hash_without_samples(), stride_orders, autocast_dtypes)


def _has_failed_for_meta_weights(call: Call) -> bool:
    """Whether weights are on the meta device, and the real call has raised or given meta tensors.

    Meta weights alone are no fault, since a hook may load their values for each forward pass.
    """
    if "meta" not in call.weight_device_types():
        return False
    if not call.has_real_result:
        return True
    return any(tensor.is_meta for tensor in tensors_in(call.real_result))


def _compute_what_is_needed(
    query: _Query, form: OutputForm, found: OutputsBySample, real_output: Any | None
) -> OutputsBySample:
    """Compute the samples that were not found, or the whole batch if stored outputs will not do.

    If the real call has given a `real_output`, nothing runs, and all the samples come from that.
    """
    call = query.call
    all_samples = list(range(call.inputs.size))
    missing = [i for i in all_samples if i not in found]
    if query.will_check_mixing():  # the check needs the outputs that this very batch gives
        needed = all_samples
    elif _needs_computed_padding(call, form):
        needed = all_samples
        if not missing:  # the whole batch is stored, and is computed only for its padding
            call.padding.count_hit_lost_to_padding()  # warns once this has happened many times
    else:
        needed = missing

    if real_output is not None:
        return encode_real_output(call, real_output, form)
    return compute_samples(call, needed, form)


def _needs_computed_padding(call: Call, form: OutputForm) -> bool:
    """Whether the batch must be computed, since the loss may yet prove to read masked positions.

    Stored outputs have zeros at masked positions, in place of the computed values. So a batch with
    padding is computed until a gradient has shown whether the loss reads those positions. If no
    such gradient can ever come, the stored outputs are used at once.
    """
    if not call.has_padding:
        return False
    padding_can_have_gradient = any(
        tensor.is_padded and tensor.dtype.is_floating_point for tensor in form.tensors
    )
    return padding_can_have_gradient and call.padding.may_yet_learn_what_loss_reads(call.root)


def _require_unchanged(query: _Query, before: ModuleState) -> None:
    """Raise a `Bypass` if the cache's own runs have changed an attribute of a cached module."""
    if not before.differs_by_assignment(ModuleState(query.call.cached_modules)):
        return
    # The change may be harmless, such as a lazy buffer for a new input. The cache undoes what its
    # own runs assign, so have the next lookup make the real call, which builds the buffer for good.
    query.kind.call_count = 0
    # If this lookup began with the real call, the module changes itself even after such a call, so
    # the bypass is permanent. Otherwise only this call bypasses the cache.
    raise query.call.permanent_if_real_call_worked(why.CHANGES_ITSELF)


def _output_to_serve(call: Call, samples: _Samples) -> Any:
    """The last cached layer's output for the whole batch.

    If a batch with padding has just been computed whole, that output is served, since it has the
    true values at masked positions. Any other batch is assembled from its samples, with zeros at
    masked positions. Either way, the output of a batch with padding is watched, so that a backward
    pass through it shows whether the loss reads those positions.
    """
    if call.output_with_computed_padding is not None:
        output = call.output_with_computed_padding
        return call.padding.watch_for_reads_of_padding(output, call.mask, is_zero_padded=False)
    in_order = [samples.outputs[i] for i in range(call.inputs.size)]
    output = samples.form.assemble(in_order, call.mask)
    return call.padding.watch_for_reads_of_padding(output, call.mask, is_zero_padded=True)
