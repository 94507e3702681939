"""Finding a call's samples: identifying the module, looking up, and computing what is missing."""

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
from ..._torch.tensors import tensors_in, wrapped_by
from ..hashes.checksum import Checksums
from ..transfers import to_device
from . import reasons as why
from .batches import OutputForm, hash_of, order_of
from .call import Call, Rows
from .identity import State, check_hooks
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

    #: A hash of its own tensors and attributes, and one of all that its outputs depend on.
    owner: bytes
    key: bytes
    layout: OutputForm
    #: The precision that it computes in.
    epsilon: float


@dataclasses.dataclass
class Kind:
    """What is known of the calls that differ only in their samples and their padded length."""

    #: The first is the module's own, in which it may fill tables.
    calls: int = 0
    #: What the checked batches had, since a check shows only the faults that its batch can have.
    checked: frozenset[str] = frozenset()
    #: Kept only with `check=False`.
    identity: Identity | None = None


class Lookup:
    def __init__(self, store: Store, check: bool) -> None:
        self.store, self._check = store, check
        self._kinds: dict[bytes, Kind] = collections.defaultdict(Kind)
        self._refusals: dict[bytes, str] = {}
        #: The latest owners since the last hit, each with the number of its calls.
        self._owners: collections.Counter[bytes] = collections.Counter()
        #: With `check=False`, the ids of all the tensors that the identities rest on.
        self._trusted: set[int] = set()
        #: The types of the devices that the weights were on when they were last read.
        self._home: set[str] = set()
        self.products = Products(store.max_bytes if check else 0)

    def notice_release(self, module: nn.Module) -> None:
        """End the promise of `check=False` if a parameter that it covers may train."""
        parameters = module.parameters() if self._trusted else ()
        if any(param.requires_grad and id(param) in self._trusted for param in parameters):
            self._trusted.clear()
            for kind in self._kinds.values():
                kind.identity = None

    def answer(self, call: Call) -> tuple[OutputForm, Any, int]:
        """The layout and the output of the last cached layer, and the number of hits."""
        inputs, depth = call.inputs, call.layers.depth
        family = hash_of(depth, inputs.outline, inputs.is_batched, inputs.is_padded)
        if family in self._refusals:
            raise Obstacle(self._refusals[family])
        if call.has_padding and call.padding.is_read:
            raise Obstacle(why.PADDING_IS_READ)
        before = itertools.takewhile(lambda one: one is not call.modules[0], call.module.modules())
        check_hooks([*before, *call.modules][1:])  # the module's own hooks run in any case
        types = sorted({"cpu", *(device.type for device in call.accelerators)})
        autocast = [torch.get_autocast_dtype(t) for t in types if torch.is_autocast_enabled(t)]
        name = hash_of(inputs.form(), [order_of(tensor) for tensor in inputs.tensors], autocast)
        # What comes before the layers may depend on the mode, and only a check would see that.
        kind = self._kinds[hash_of(name, depth, self._check or call.module.training)]
        try:
            layout, rows, hits = self._rows(call, name, kind)
        except Uncacheable as reason:
            self._refusals[family] = str(reason)
            raise
        if call.returned:
            return layout, None, hits
        if call.unabridged:
            output = call.unabridged[0]
        else:
            output = layout.output([rows[i] for i in range(len(rows))], call.mask)
        return layout, call.padding.watch(output, call.mask, has_zeros=not call.unabridged), hits

    def _rows(self, call: Call, name: bytes, kind: Kind) -> tuple[OutputForm, Rows, int]:
        samples = call.inputs.keys(call.keyed, call.padding.fillers)
        facts = {"one": True, "several": len(samples) > 1, "distinct": len(set(samples)) > 1}
        new = {k for k, is_so in {**facts, "padded": not call.keyed.all()}.items() if is_so}
        new -= kind.checked
        if identity := kind.identity:
            found = self.store.read([hash_of(identity.key, sample) for sample in samples])
            should_run = new or _needs_true_padding(call, identity.layout)
            if len(found) == len(samples) and (not should_run or self._lacks_weights(call)):
                return identity.layout, found, len(found)
        if self._trusted and self._lacks_weights(call):
            raise FreezableError(
                f"A sample is not in the cache of this {type(call.module).__name__}, whose weights "
                "have left the device. Bring them back, or run every sample before you move them."
            )
        if not kind.calls:
            self._make_first_call(call)
        kind.calls += 1
        state = State(call.modules)
        with call.in_private():
            identity = identity or self._identify(call, name, state)
            keys = [hash_of(identity.key, sample) for sample in samples]
            found = self.store.read(keys)
            missing = [i for i in range(len(keys)) if i not in found]
            # The first batch that could show mixing has to be computed as a whole.
            if new & facts.keys():
                missing = list(range(len(keys)))
            elif _needs_true_padding(call, identity.layout):
                if not missing:
                    call.padding.note_lost_hit()
                missing = list(range(len(keys)))
            fresh = call.compute(missing, identity.layout)
            rows = found | fresh
            if new or (kind.calls >= _SECOND_CHECK and kind.calls.bit_count() == 1):
                call.check(keys, rows, identity.layout, identity.epsilon)
            if not state.equals(State(call.modules)):
                kind.calls = 0  # it may just have to fill a table for a new input
                raise (Uncacheable if call.returned else Bypass)(why.CHANGES_ITSELF)
        kind.checked, kind.identity = kind.checked | new, None if self._check else identity
        if len(fresh) < len(rows):
            self._owners.clear()
        try:
            self.store.write(identity.owner, {keys[i]: fresh[i] for i in fresh if i not in found})
        except Obstacle as reason:  # the samples are computed, so the call can still be served
            warn_once([self], "write", f"cache_outputs cannot store samples, because {reason}.")
        return identity.layout, rows, len(rows) - len(fresh)

    def _make_first_call(self, call: Call) -> None:
        """Weights on the meta device are a fault only if it fails, since hooks may fetch them."""
        try:
            call.run_watched()
        except Bypass as reason:
            gave_values = call.returned and not any(t.is_meta for t in tensors_in(call.returned))
            if gave_values or "meta" not in _device_types(call):
                raise
            if self._check:
                raise Obstacle(why.ON_META) from reason
            raise FreezableError(
                f"This {type(call.module).__name__} is on the meta device, but the first call "
                "needs the weights, to tell which entries are theirs. Move them after that call."
            ) from reason.__cause__

    def _lacks_weights(self, call: Call) -> bool:
        """A part that has been on the CPU all along may well take its inputs from a device."""
        types = _device_types(call)
        has_moved_to_cpu = types == {"cpu"} and self._home != types
        return "meta" in types or (has_moved_to_cpu and bool(call.accelerators))

    def _identify(self, call: Call, name: bytes, state: State) -> Identity:
        """Read all the module's tensors, and run the kept sample under a trace."""
        if any(t.is_meta or is_sharded(t) or wrapped_by(t) for t in state.tensors):
            raise Obstacle(why.NOT_WHOLE)
        # A device's checksums are fetched later, together with the kept sample's output.
        hashes = _hashes([tensor for tensor in state.tensors if tensor.is_cpu])[0]
        keeps_changing = len(self._owners) >= _MAX_CHANGES
        if keeps_changing:  # the run would probably be in vain
            self._check_lasts(_owner(state, hashes))

        sample = self._kept_sample(call, name, state, hashes)
        mask = call.mask_in(sample)
        sample = [to_device(kept, given.device) for kept, given in zip(sample, call.inputs.tensors)]
        trace = Trace(sample, execute=partial(self.products.run, hashes))
        layout, output = call.run(sample, mask, trace)

        unread = [t for t in (*state.tensors, *trace.read.values()) if id(t) not in hashes]
        more_hashes, fetched = _hashes(unread, along=output.tensors)
        hashes.update(more_hashes)
        owner = _owner(state, hashes)
        if not keeps_changing:
            self._check_lasts(owner)
        self.products.keep_for(owner)
        key = hash_of(owner, name, layout.form, trace.operations, *map(hashes.get, trace.read))
        if not self._check:
            self._trusted.update(hashes)
            self._home = _device_types(call)

        # A kernel from outside torch shows only in the output, which is therefore in the key too.
        epsilon = epsilon_of(trace, on_accelerator=bool(call.accelerators))
        rows = output.rows(mask, fetched)
        expected = list(self.store.read([key]).values())
        if not expected or not layout.agree(rows, expected, mask, epsilon):
            expected = rows
            self.store.write(owner, {key: rows[0]})
        return Identity(owner, hash_of(key, *expected), layout, epsilon)

    def _kept_sample(self, call: Call, name: bytes, state: State, hashes: Hashes) -> list[Tensor]:
        """The shortest of the first batch, with one padded position so that the mask is used."""
        found = self.store.read([name])
        if not found:
            file = io.BytesIO()
            torch.save(call.inputs.take([call.shortest], call.length + 1), file)
            self.store.write(_owner(state, hashes), {name: file.getvalue()}, keep=True)
            found = self.store.read([name])  # another rank may have been first
        if not found:
            raise Bypass("it is full")
        tensors: list[Tensor] = torch.load(io.BytesIO(found[0]), "cpu", weights_only=True)
        return tensors

    def _check_lasts(self, owner: bytes) -> None:
        self._owners[owner] += 1
        others = [one for one in self._owners if one != owner]
        if len(others) > _MAX_CHANGES:
            del self._owners[others[0]]
        if len(others) >= _MAX_CHANGES and self._owners[owner] <= self._owners[others[-1]]:
            raise Bypass("its weights or attributes keep changing")


def _device_types(call: Call) -> set[str]:
    return {param.device.type for one in call.modules for param in one.parameters(recurse=False)}


def _needs_true_padding(call: Call, layout: OutputForm) -> bool:
    """Whether the zeros that a hit has at masked positions might be read, as far as is known."""
    can_show = any(padded and dtype.is_floating_point for _, dtype, _, _, padded in layout.kinds)
    return call.has_padding and can_show and call.padding.awaits_backward(call.module)


def _hashes(tensors: list[Tensor], along: Sequence[Tensor] = ()) -> tuple[Hashes, list[Tensor]]:
    """The hashes of some tensors, and the values of others on the CPU, for one wait."""
    checksums = Checksums()
    sums = {id(tensor): checksums.add(tensor) for tensor in tensors}
    fetched = checksums.finish(along)
    return {key: hash_of(checksum) for key, checksum in sums.items()}, fetched


def _owner(state: State, hashes: Hashes) -> bytes:
    """A hash of the module's own tensors and attributes. It adds the missing ones to `hashes`."""
    distinct = {id(tensor): tensor for tensor in state.tensors}
    hashes.update(_hashes([tensor for key, tensor in distinct.items() if key not in hashes])[0])
    return hash_of(torch.__version__, state.words, *(hashes[key] for key in distinct))
