"""Finding a call's samples: identifying the module, looking up, and computing what is missing."""

import collections
import dataclasses
import io
import itertools
from typing import Any, NamedTuple

import torch
from torch import nn

from .._errors import FreezableError, warn_once
from .._model._tensors import wrapped_by
from .._torch._fsdp import is_sharded
from ._batches import OutputForm, hash_of, hash_tensors, order_of
from ._call import Call
from ._identity import State, check_hooks
from ._reasons import CHANGES_ITSELF, NOT_WHOLE, Bypass, Obstacle, Uncacheable
from ._store import Store
from ._trace import Trace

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
        return layout, layout.output([rows[i] for i in range(len(rows))], call.mask), hits

    def _rows(self, call: Call, name: bytes, kind: Kind) -> Any:
        samples = call.inputs.rows(call.keyed, in_short=True)
        facts = {"one": True, "several": len(samples) > 1, "distinct": len(set(samples)) > 1}
        new = {k for k, is_so in {**facts, "padded": not call.keyed.all()}.items() if is_so}
        new -= kind.checked
        if identity := kind.identity:
            found = self.store.read([hash_of(identity.key, sample) for sample in samples])
            if len(found) == len(samples) and (not new or _lacks_weights(call)):
                return identity.layout, found, len(found)
        if self._trusted and _lacks_weights(call):
            raise FreezableError(
                f"A sample is not in the cache of this {type(call.module).__name__}, whose weights "
                "have left the device. Bring them back, or run every sample before you move them."
            )
        kind.calls += 1
        if kind.calls == 1:
            call.run_watched()
        state = State(call.modules)
        with call.in_private():
            identity = identity or self._identify(call, name, state)
            keys = [hash_of(identity.key, sample) for sample in samples]
            found = self.store.read(keys)
            # The first batch that could show mixing has to be computed as a whole.
            missing = [i for i in range(len(keys)) if i not in found or new & facts.keys()]
            rows = found | (fresh := call.compute(missing, identity.layout))
            if new or (kind.calls >= _SECOND_CHECK and kind.calls.bit_count() == 1):
                call.check(keys, rows, identity.layout, identity.epsilon)
            if not state.equals(State(call.modules)):
                kind.calls = 0  # it may just have to fill a table for a new input
                raise (Uncacheable if call.returned else Bypass)(CHANGES_ITSELF)
        kind.checked, kind.identity = kind.checked | new, None if self._check else identity
        if len(fresh) < len(rows):
            self._owners.clear()
        try:
            self.store.write(identity.owner, {keys[i]: fresh[i] for i in fresh if i not in found})
        except Obstacle as reason:  # the samples are computed, so the call can still be served
            warn_once([self], "write", f"cache_outputs cannot store samples, because {reason}.")
        return identity.layout, rows, len(rows) - len(fresh)

    def _identify(self, call: Call, name: bytes, state: State) -> Identity:
        """Read all the module's tensors, and run the kept sample under a trace."""
        if any(t.is_meta or is_sharded(t) or wrapped_by(t) for t in state.tensors):
            raise Obstacle(NOT_WHOLE)
        hashes = dict(zip(map(id, state.tensors), hash_tensors(state.tensors)))
        owner = hash_of(torch.__version__, state.words, *hashes.values())
        self._check_lasts(owner)
        sample = self._kept_sample(call, name, owner)
        mask, trace = call.mask_in(sample), Trace(sample)
        layout, rows = call.run(sample, trace)
        others = [tensor for key, tensor in trace.read.items() if key not in hashes]
        hashes.update(zip(map(id, others), hash_tensors(others)))
        key = hash_of(owner, name, layout.form, trace.operations, *map(hashes.get, trace.read))
        self._trusted.update(() if self._check else hashes)

        # An accelerator may round float32 to the digits of float16, and 8 bits are widened first.
        dtypes = {torch.float16 if call.accelerators else torch.float64, *trace.dtypes}
        coarsest = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
        epsilon = min(coarsest, torch.finfo(torch.bfloat16).eps)
        # A kernel from outside torch shows only in the output, which is therefore in the key too.
        expected = list(self.store.read([key]).values())
        if not expected or not layout.agree(rows, expected, mask, epsilon):
            self.store.write(owner, {key: (expected := rows)[0]})
        return Identity(owner, hash_of(key, *expected), layout, epsilon)

    def _kept_sample(self, call: Call, name: bytes, owner: bytes) -> list[torch.Tensor]:
        """The shortest of the first batch, with one padded position so that the mask is used."""
        if not (found := self.store.read([name])):
            torch.save(call.inputs.take([call.shortest], call.length + 1), file := io.BytesIO())
            self.store.write(owner, {name: file.getvalue()}, keep=True)
        if not (found := found or self.store.read([name])):  # another rank may have been first
            raise Bypass("it is full")
        tensors = torch.load(io.BytesIO(found[0]), "cpu", weights_only=True)
        return [kept.to(given.device) for kept, given in zip(tensors, call.inputs.tensors)]

    def _check_lasts(self, owner: bytes) -> None:
        self._owners[owner] += 1
        others = [one for one in self._owners if one != owner]
        if len(others) > _MAX_CHANGES:
            del self._owners[others[0]]
        if len(others) >= _MAX_CHANGES and self._owners[owner] <= self._owners[others[-1]]:
            raise Bypass("its weights or attributes keep changing")


def _lacks_weights(call: Call) -> bool:
    types = {param.device.type for one in call.modules for param in one.parameters(recurse=False)}
    return "meta" in types or (types == {"cpu"} and bool(call.accelerators))
