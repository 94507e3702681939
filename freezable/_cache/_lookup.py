"""Finding a call's samples: identifying the module, looking up, and computing what is missing."""

import collections
import dataclasses
import io
import itertools
from typing import NamedTuple

import torch
from torch import nn

from .._errors import FreezableError
from ._batches import hash_of
from ._call import Call, Result
from ._identity import State, check_hooks, hash_tensors
from ._layers import Bound, inputs_of
from ._reasons import Bypass, Obstacle, Uncacheable
from ._store import Store
from ._trace import Trace

#: A check comes with the first call, with this one, and each time that the count has doubled.
_SECOND_CHECK = 16
#: After this many sets of weights without a hit, the cache stores nothing until one set lasts.
_MAX_CHANGES = 8
_MAX_KINDS = 4096


class Identity(NamedTuple):
    """What a module computes for one kind of input."""

    #: A hash of its own tensors and attributes, and one of all that its outputs depend on.
    owner: bytes
    key: bytes
    #: The result for the kept sample, without the values.
    like: Result
    #: The precision that it computes in.
    epsilon: float
    #: The ids of the tensors that it has or reads.
    tensors: set[int]


@dataclasses.dataclass
class Kind:
    """What is known of the calls that differ only in their samples and their padded length."""

    calls: int = 0
    #: Whether the module has had a call of its own, in which it may fill tables.
    has_run: bool = False
    #: The best batch that has passed a check: one sample (1), equal ones (2) or distinct ones (3).
    level: int = 0
    was_padded: bool = False
    #: Kept only with `check=False`.
    identity: Identity | None = None


class Answer(NamedTuple):
    rows: dict[int, bytes]
    like: Result
    hits: int
    #: Why the new samples could not be stored, and whether to warn of it.
    trouble: tuple[str, bool] | None


class Lookup:
    def __init__(self, store: Store, check: bool) -> None:
        self.store, self._check = store, check
        self._kinds: dict[bytes, Kind] = {}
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

    def answer(self, module: nn.Module, call: Call) -> Answer:
        inputs = call.inputs
        family = hash_of(call.part.depth, inputs.outline, inputs.is_batched, inputs.is_padded)
        if family in self._refusals:
            raise Obstacle(self._refusals[family])
        types = ["cpu", *(device.type for device in call.devices if device.type != "meta")]
        autocast = [torch.get_autocast_dtype(t) for t in types if torch.is_autocast_enabled(t)]
        name = hash_of(inputs.form(), inputs.orders(), autocast)
        if len(self._kinds) >= _MAX_KINDS:
            self._kinds.clear()
        # What comes before the layers may depend on the mode, and only a check would see that.
        scope = hash_of(name, call.part.depth, self._check or module.training)
        try:
            return self._answer(module, call, name, self._kinds.setdefault(scope, Kind()))
        except Uncacheable as reason:
            self._refusals[family] = str(reason)
            raise

    def _answer(self, module: nn.Module, call: Call, name: bytes, kind: Kind) -> Answer:
        check_hooks(_inside(module, call))
        everything = list(range(call.inputs.size))
        level = 1 + (len(everything) > 1) + (len(set(call.samples)) > 1)
        is_new = level > kind.level or call.is_padded > kind.was_padded
        if kind.identity:
            keys, rows = self._read(kind.identity, call)
            if len(rows) == len(keys) and (
                not is_new or _lacks_weights(call.part.modules, call.forward)
            ):
                return Answer(rows, kind.identity.like, len(rows), None)
        if self._trusted and _lacks_weights(call.part.modules, call.forward):
            raise Bypass("a sample is not in the cache")
        if not kind.has_run:
            kind.has_run = True
            call.run_watched()
        kind.calls += 1
        state = State(call.part.modules)
        with call.in_private(module):
            identity = kind.identity or self._identify(call, name, state)
            keys, found = self._read(identity, call)
            # A check has to compare with what the whole batch gives, if it is the first to mix.
            missing = [i for i in everything if i not in found or level > kind.level]
            fresh = call.compute(missing, identity.like) if missing or call.returned else {}
            rows = found | fresh
            if is_new or (kind.calls >= _SECOND_CHECK and kind.calls.bit_count() == 1):
                call.check(rows, identity.like, identity.epsilon)
            if not state.equals(State(call.part.modules)):
                kind.has_run = False  # it may just have to fill a table for a new input
                raise (Uncacheable if call.returned else Bypass)(
                    "its forward() changes its own attributes, which a hit would not do. Keep "
                    "counters and results in the caller, or cache a part of it"
                )
        kind.level, kind.was_padded = max(kind.level, level), kind.was_padded or call.is_padded
        if not self._check:
            kind.identity = identity
            self._trusted |= identity.tensors
        if len(fresh) < len(rows):
            self._owners.clear()
        trouble = None
        try:
            if new := {keys[i]: row for i, row in fresh.items() if i not in found}:
                self.store.write(identity.owner, new)
        except Bypass as reason:
            trouble = str(reason), isinstance(reason, Obstacle)
        return Answer(rows, identity.like, len(rows) - len(fresh), trouble)

    def _read(self, identity: Identity, call: Call) -> tuple[list[bytes], dict[int, bytes]]:
        keys = [hash_of(identity.key, sample) for sample in call.samples]
        return keys, self.store.read(keys)

    def _identify(self, call: Call, name: bytes, state: State) -> Identity:
        """Run the kept sample under a trace."""
        owner = state.hash()
        self._check_lasts(owner)
        if not (found := self.store.read([name])):
            torch.save(call.sample_to_keep(), file := io.BytesIO())
            self.store.write(owner, {name: file.getvalue()}, is_input=True)
            found = self.store.read([name]) or {0: file.getvalue()}  # another rank may be first
        sample = torch.load(io.BytesIO(found[0]), "cpu", weights_only=True)
        sample = [kept.to(given.device) for kept, given in zip(sample, call.inputs.tensors)]
        mask, trace = call.mask_in(sample), Trace(sample)
        result = call.run(sample, trace)
        own = set(map(id, state.tensors))
        others = [tensor for key, tensor in trace.read.items() if key not in own]
        places = {id(tensor): i for i, tensor in enumerate([*state.tensors, *others])}
        words = owner, name, result.form(), trace.operations, [places[key] for key in trace.read]
        key = hash_tensors(others, *words)

        # An accelerator may round float32 to the digits of float16, and 8 bits are widened first.
        dtypes = {torch.float16 if call.devices else torch.float64, *trace.dtypes}
        coarsest = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
        epsilon = min(coarsest, torch.finfo(torch.bfloat16).eps)
        # A kernel from outside torch shows only in the output, which is therefore in the key too.
        expected = list(self.store.read([key]).values())
        if not expected or not result.layout.agree(result.rows, expected, mask, epsilon):
            expected = result.rows
            self.store.write(owner, {key: expected[0]})
        key = hash_of(key, expected[0])
        return Identity(owner, key, result._replace(rows=[]), epsilon, set(places))

    def _check_lasts(self, owner: bytes) -> None:
        self._owners[owner] += 1
        if len(self._owners) > _MAX_CHANGES + 1:
            del self._owners[next(iter(self._owners))]
        others = [calls for one, calls in self._owners.items() if one != owner]
        if len(others) >= _MAX_CHANGES and self._owners[owner] <= others[-1]:
            raise Bypass("its weights or attributes keep changing")

    def check_has_weights(self, module: nn.Module, forward: Bound, reason: str) -> None:
        if self._trusted and _lacks_weights(list(module.modules()), forward):
            raise FreezableError(
                f"This {type(module).__name__} has to compute, because {reason.partition('. ')[0]}. "
                "But its weights are on the meta device, or on the CPU while its inputs are not. "
                "Bring them back, or fill the cache with every sample before you move them."
            )


def _inside(module: nn.Module, call: Call) -> list[nn.Module]:
    """The cached modules and those that are registered before them, without the root."""
    first = call.part.modules[0]
    before = itertools.takewhile(lambda one: one is not first, module.modules())
    return [*before, *call.part.modules][1:]


def _lacks_weights(modules: list[nn.Module], forward: Bound) -> bool:
    types = {param.device.type for one in modules for param in one.parameters(recurse=False)}
    return "meta" in types or (types == {"cpu"} and not all(t.is_cpu for t in inputs_of(forward)))
