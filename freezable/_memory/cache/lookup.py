"""Finding a call's samples: identifying the module, looking up, and computing what is missing.

A stored output is right only for the weights and the code that computed it. So its key is built up
from hashes, each of which covers more::

    input_key      the arguments apart from their samples, and autocast's dtypes
    owner          the module's own tensors and plain attributes, and torch's version
    Identity.key   both of those, with the operations and the output of the kept sample
    a sample's key that, with the sample's own values

After any change the old entries are simply not found, and they are deleted when the store is full.

A *sample* is one index of a batch. The *kept sample* is one stored input, which is run under a
trace to see what the module does. A *check* computes a few samples again in other batches, to see
whether the module mixes them. A *form* is an output's nesting, shapes and dtypes, without values.
"""

import collections
import dataclasses
import io
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._errors import FreezableError, warn_once
from ..._torch.private.fsdp import is_sharded
from ..._torch.tensors import taken_over_by, tensors_in
from ..hashes.checksum import Checksums
from ..transfers import to_device
from . import reasons as why
from .batches import hash_of, order_of
from .call import Call, Encoded
from .identity import State, check_hooks
from .outputs import OutputForm
from .products import Hashes, Products
from .reasons import Bypass, Obstacle, Uncacheable
from .rounding import epsilon_of
from .store import Store
from .trace import Trace

#: A check comes with the first call, with this one, and each time that the count has doubled.
_SECOND_CHECK = 16
#: After this many sets of weights without a hit, the cache stores nothing until one set lasts.
_MAX_CHANGES = 8


class Identity(NamedTuple):
    """What a module computes for one kind of input."""

    #: A hash of its own tensors and attributes.
    owner: bytes
    #: A hash of all that its outputs depend on, apart from the samples.
    key: bytes
    form: OutputForm
    #: The precision that it computes in.
    epsilon: float


class Answer(NamedTuple):
    """What the last cached layer gives for a call."""

    form: OutputForm
    #: None if the caller's own call has been made, and nothing remains to be served.
    output: Any
    hits: int


class _Samples(NamedTuple):
    """The outputs of all the samples of a call, of which `hits` came from the store."""

    form: OutputForm
    outputs: Encoded
    hits: int


@dataclasses.dataclass
class Kind:
    """What is known of the calls that differ only in their samples and their padded length."""

    #: The first call runs the real forward pass, so that lazy buffers get built.
    calls: int = 0
    #: The `_traits` of the batches that were checked.
    checked: frozenset[str] = frozenset()
    #: Kept only with `check=False`.
    identity: Identity | None = None


class Lookup:
    """One cache's store, with what it has learned about the module."""

    def __init__(self, store: Store, check: bool) -> None:
        self.store = store
        self._check = check
        self._kinds: dict[bytes, Kind] = collections.defaultdict(Kind)
        #: The reason for each arrangement of arguments that has proved `Uncacheable`.
        self._refusals: dict[bytes, str] = {}
        #: The latest owners since the last hit, each with the number of its calls.
        self._owners: collections.Counter[bytes] = collections.Counter()
        #: With `check=False`, the ids of all the tensors that the identities rest on.
        self._trusted: set[int] = set()
        #: The types of the devices that the weights were on when they were last read.
        self._home: set[str] = set()
        self.products = Products(store.max_bytes if check else 0)

    def notice_release(self, module: nn.Module) -> None:
        """With `check=False`, forget the identities if a parameter that they rest on may train.

        That option promises that nothing changes, but only until something is unfrozen.
        """
        if not self._trusted:  # it has ids only with `check=False`
            return
        if any(param.requires_grad and id(param) in self._trusted for param in module.parameters()):
            self._trusted.clear()
            for kind in self._kinds.values():
                kind.identity = None

    def answer(self, call: Call) -> Answer:
        """Look up or compute each sample of a call. Raises a `Bypass` if that cannot be done."""
        inputs = call.inputs
        depth = call.layers.depth
        # An `Uncacheable` holds for all later calls whose arguments are arranged like these.
        arrangement = hash_of(depth, inputs.outline, inputs.is_batched, inputs.is_padded)
        if arrangement in self._refusals:
            raise Obstacle(self._refusals[arrangement])
        if call.has_padding and call.padding.is_read:
            raise Obstacle(why.PADDING_IS_READ)
        check_hooks(_modules_inside(call))

        input_key = _input_key(call)
        # What comes before the layers may depend on the mode. The kept sample would show that, but
        # with `check=False` it runs only once for each kind, so each mode is a kind of its own.
        kind = self._kinds[hash_of(input_key, depth, self._check or call.module.training)]
        try:
            form, outputs, hits = self._find_samples(call, input_key, kind)
        except Uncacheable as reason:
            self._refusals[arrangement] = str(reason)
            raise

        if call.returned:
            return Answer(form, None, hits)
        if call.unabridged:  # the whole batch was computed, so masked positions have true values
            output = call.unabridged[0]
        else:
            output = form.output([outputs[i] for i in range(len(outputs))], call.mask)
        output = call.padding.watch(output, call.mask, has_zeros=not call.unabridged)
        return Answer(form, output, hits)

    def _find_samples(self, call: Call, input_key: bytes, kind: Kind) -> _Samples:
        """The output of each sample of a call, from the store where possible.

        With `check=False`, a batch that is all in the store needs no run. Any other call identifies
        the module, computes what is missing, checks it if a check is due, and stores it.
        """
        samples = call.inputs.keys(call.keyed, call.padding.fillers)
        # The traits of this batch, such as having padding, that no check has covered yet.
        unchecked = _traits(call, samples) - kind.checked
        identity = kind.identity  # it is remembered only with `check=False`
        if identity is not None:
            found = self.store.read([hash_of(identity.key, sample) for sample in samples])
            should_run = unchecked or _needs_true_padding(call, identity.form)
            if len(found) == len(samples) and (not should_run or self._lacks_weights(call)):
                return _Samples(identity.form, found, hits=len(found))
        if self._trusted and self._lacks_weights(call):
            raise FreezableError(
                f"A sample is not in the cache of this {type(call.module).__name__}, whose weights "
                "have left the device. Bring them back, or run every sample before you move them."
            )

        if not kind.calls:
            self._make_first_call(call)
        kind.calls += 1
        state = State(call.modules)
        with call.isolated():
            if identity is None:
                identity = self._identify(call, input_key, state)
            keys = [hash_of(identity.key, sample) for sample in samples]
            found = self.store.read(keys)
            to_compute = _samples_to_compute(call, identity.form, found, unchecked)
            computed = call.compute(to_compute, identity.form)
            outputs = found | computed
            is_power_of_two = kind.calls.bit_count() == 1
            if unchecked or (kind.calls >= _SECOND_CHECK and is_power_of_two):
                call.check(keys, outputs, identity.form, identity.epsilon)
            if not state.equals(State(call.modules)):
                kind.calls = 0  # it may only have to build a lazy buffer for a new input
                fault = Uncacheable if call.returned else Bypass
                raise fault(why.CHANGES_ITSELF)

        kind.checked |= unchecked
        if not self._check:
            kind.identity = identity
        hits = len(outputs) - len(computed)
        if hits:  # the weights last long enough to be worth caching
            self._owners.clear()
        self._write(identity.owner, {keys[i]: computed[i] for i in computed if i not in found})
        return _Samples(identity.form, outputs, hits)

    def _write(self, owner: bytes, entries: dict[bytes, bytes]) -> None:
        try:
            self.store.write(owner, entries)
        except Obstacle as reason:  # the samples are computed, so the call can still be served
            warn_once([self], "write", f"cache_outputs cannot store samples, because {reason}.")

    def _make_first_call(self, call: Call) -> None:
        """Make the caller's own call, and explain a failure that comes from the meta device.

        Weights on that device are no fault in themselves, since hooks may fetch them.
        """
        try:
            call.run_watched()
        except Bypass as reason:
            results = tensors_in(call.returned)
            gave_values = call.returned and not any(tensor.is_meta for tensor in results)
            if gave_values or "meta" not in _device_types(call):
                raise  # the meta device is not the cause
            if self._check:
                raise Obstacle(why.ON_META) from reason
            raise FreezableError(
                f"This {type(call.module).__name__} is on the meta device, but the first call "
                "needs the weights, to tell which entries are theirs. Move them after that call."
            ) from reason.__cause__

    def _lacks_weights(self, call: Call) -> bool:
        """Whether the weights have been moved away, as `check=False` allows.

        A part that has been on the CPU all along may well take its inputs from a device.
        """
        types = _device_types(call)
        has_moved_to_cpu = types == {"cpu"} and self._home != types
        return "meta" in types or (has_moved_to_cpu and bool(call.accelerators))

    def _identify(self, call: Call, input_key: bytes, state: State) -> Identity:
        """Read all the module's tensors, and run the kept sample under a trace."""
        if any(one.is_meta or is_sharded(one) or taken_over_by(one) for one in state.tensors):
            raise Obstacle(why.NOT_WHOLE)
        # A device's checksums are fetched later, together with the kept sample's output.
        hashes, _ = _hashes([tensor for tensor in state.tensors if tensor.is_cpu])
        keeps_changing = len(self._owners) >= _MAX_CHANGES
        if keeps_changing:  # the run would probably be in vain, so decide before it and not after
            self._check_lasts(_owner(state, hashes))

        sample = self._kept_sample(call, input_key, state, hashes)
        mask = call.mask_in(sample)
        sample = [to_device(kept, given.device) for kept, given in zip(sample, call.inputs.tensors)]
        trace = Trace(sample, execute=partial(self.products.run, hashes))
        form, output = call.run(sample, mask, trace)

        unhashed = [one for one in (*state.tensors, *trace.read.values()) if id(one) not in hashes]
        more_hashes, fetched = _hashes(unhashed, also_fetch=output.tensors)
        hashes.update(more_hashes)
        owner = _owner(state, hashes)
        if not keeps_changing:
            self._check_lasts(owner)
        self.products.keep_for(owner)
        run_key = hash_of(
            owner, input_key, form.hash, trace.operations, *map(hashes.get, trace.read)
        )
        if not self._check:  # later calls reuse this identity, so note what it rests on
            self._trusted.update(hashes)
            self._home = _device_types(call)

        # A kernel from outside torch shows only in the output, which is therefore in the key too.
        # The stored output counts for as long as the new one differs from it only by rounding.
        epsilon = epsilon_of(trace, on_accelerator=bool(call.accelerators))
        computed = output.encode(mask, fetched)
        expected = list(self.store.read([run_key]).values())
        if not expected or not form.agree(computed, expected, mask, epsilon):
            expected = computed
            self.store.write(owner, {run_key: computed[0]})
        return Identity(owner, hash_of(run_key, *expected), form, epsilon)

    def _kept_sample(
        self, call: Call, input_key: bytes, state: State, hashes: Hashes
    ) -> list[Tensor]:
        """The stored sample for this kind of input. If there is none, this call provides it.

        It is the shortest of its batch, with one padded position so that the mask is used.
        """
        found = self.store.read([input_key])
        if not found:
            file = io.BytesIO()
            torch.save(call.inputs.take([call.shortest], call.shortest_length + 1), file)
            self.store.write(_owner(state, hashes), {input_key: file.getvalue()}, keep=True)
            found = self.store.read([input_key])  # another rank may have been first
        if not found:
            raise Bypass("it is full")
        tensors: list[Tensor] = torch.load(io.BytesIO(found[0]), "cpu", weights_only=True)
        return tensors

    def _check_lasts(self, owner: bytes) -> None:
        """Count a call with these weights, and raise if weights change too often to be worth it.

        `owner` is the hash of the weights. Once `_MAX_CHANGES` other sets of weights have gone by
        without a hit, this set is cached only after it has had more calls than the newest of those.
        """
        self._owners[owner] += 1
        others = [one for one in self._owners if one != owner]
        if len(others) > _MAX_CHANGES:
            del self._owners[others[0]]
        if len(others) >= _MAX_CHANGES and self._owners[owner] <= self._owners[others[-1]]:
            raise Bypass("its weights or attributes keep changing")


def _modules_inside(call: Call) -> list[nn.Module]:
    """The cached modules and those before them, without the outermost, whose hooks always run."""
    first_cached = call.modules[0]
    before = itertools.takewhile(lambda one: one is not first_cached, call.module.modules())
    return [*before, *call.modules][1:]


def _input_key(call: Call) -> bytes:
    """A hash of the arguments apart from their samples, and of autocast's dtypes."""
    types = sorted({"cpu", *(device.type for device in call.accelerators)})
    autocast = [torch.get_autocast_dtype(one) for one in types if torch.is_autocast_enabled(one)]
    orders = [order_of(tensor) for tensor in call.inputs.tensors]
    return hash_of(call.inputs.form(), orders, autocast)


def _traits(call: Call, samples: list[bytes]) -> set[str]:
    """The properties of this batch, each of which has to be checked once.

    A check of one sample cannot show that the module mixes samples, nor one without padding that
    it reads padding. So the first batch that has a new property is checked too.
    """
    traits = {"any batch"}
    if len(samples) > 1:
        traits.add("several")
    if len(set(samples)) > 1:
        traits.add("distinct")
    if not call.keyed.all():  # it is false for the padding after a sample
        traits.add("padded")
    return traits


def _samples_to_compute(
    call: Call, form: OutputForm, found: Encoded, unchecked: set[str]
) -> list[int]:
    """The indices of the samples that were not found, or of all if stored ones will not do.

    `unchecked` has those of this batch's `_traits` that no check has covered yet.
    """
    everything = list(range(call.inputs.size))
    # A check for mixing needs outputs from this very batch. One for padding can use stored ones.
    if unchecked - {"padded"}:
        return everything
    missing = [i for i in everything if i not in found]
    if _needs_true_padding(call, form):
        if not missing:
            call.padding.note_lost_hit()  # it warns if this happens often
        return everything
    return missing


def _device_types(call: Call) -> set[str]:
    """The types of the devices that the cached modules' parameters are on."""
    return {param.device.type for one in call.modules for param in one.parameters(recurse=False)}


def _needs_true_padding(call: Call, form: OutputForm) -> bool:
    """Whether the batch must be computed, since the loss may yet prove to read masked positions.

    A hit would have zeros there, in place of the true values.
    """
    # Only a gradient shows what the loss reads, so a padded output must be able to have one.
    can_show = any(tensor.is_padded and tensor.dtype.is_floating_point for tensor in form.tensors)
    return call.has_padding and can_show and call.padding.awaits_backward(call.module)


def _hashes(
    tensors: list[Tensor], also_fetch: Sequence[Tensor] = ()
) -> tuple[Hashes, list[Tensor]]:
    """The hashes of `tensors` by their ids, and copies of `also_fetch` on the CPU.

    Both come from the device in one transfer, so that the host has to wait for it only once.
    """
    checksums = Checksums()
    sums = {id(tensor): checksums.add(tensor) for tensor in tensors}
    fetched = checksums.finish(also_fetch)
    return {key: hash_of(checksum) for key, checksum in sums.items()}, fetched


def _owner(state: State, hashes: Hashes) -> bytes:
    """A hash of the module's own tensors and attributes. It adds the missing ones to `hashes`."""
    distinct = {id(tensor): tensor for tensor in state.tensors}
    missing, _ = _hashes([tensor for key, tensor in distinct.items() if key not in hashes])
    hashes.update(missing)
    return hash_of(torch.__version__, state.described, *(hashes[key] for key in distinct))
