"""What the cached modules have: tensors, plain attributes and hooks.

A stored output is stale once a weight is loaded or an attribute such as `eps` is set. `ModuleState`
collects all such values, so that they can be part of each key.

A *hit* is a call that the cache answers from stored outputs, without running the cached modules.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..._torch.hooks import is_ours
from ..._torch.private.modules import global_forward_hooks, post_hooks, pre_hooks
from ..._torch.tree import own_buffers, own_parameters
from .extension_points import IGNORED_ATTRIBUTES, is_skippable_hook, lossy_copy_name
from .hashing import COMMON_PLAIN_TYPES, PLAIN_TYPES, TensorHashes, hash_each, hash_of
from .reasons import HAS_A_HOOK, BypassWithWarning


def require_skippable_hooks(modules: list[nn.Module]) -> None:
    """Raise if one of these modules has a forward hook that may have a side effect.

    A hit would skip such a hook. The cache also checks its results by running a few samples again
    in other batches, so the hook would see batches that the user never passed.
    """
    if not all(map(is_skippable_hook, global_forward_hooks())):
        raise BypassWithWarning(HAS_A_HOOK.format("all modules"))
    for module in modules:
        for key, hook in [*pre_hooks(module).items(), *post_hooks(module).items()]:
            if not (is_ours(key) or is_skippable_hook(hook)):  # our own hooks may be skipped
                raise BypassWithWarning(HAS_A_HOOK.format(f"a {type(module).__name__}"))


class ModuleState:
    """The tensors and plain attributes of some modules.

    Other attributes are left out. They affect a key only through the operations of a traced run.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self.tensors: list[Tensor] = []
        # Keep each attribute's description as a string. Keeping the thousands of small lists that
        # `_collect` returns would set off the garbage collector.
        texts = []
        for module in modules:
            attributes = {**vars(module), **own_parameters(module), **own_buffers(module)}
            for name, value in attributes.items():
                if name in IGNORED_ATTRIBUTES:
                    continue
                description = self._collect(value)  # this also fills `self.tensors`
                if description:
                    texts.append(repr((type(module).__name__, name, description)))
        #: All the descriptions, as in b"[('Linear', 'in_features', [4]), ...]". Do not change this
        #: format: it is hashed into the keys in users' cache files, which would then all miss.
        self.described = f"[{', '.join(texts)}]".encode()

    def _collect(self, value: Any) -> list[object]:
        """Add the tensors in a value to `tensors`, and return a description of the value.

        `(3, weight)` gives `[[3], ["tensor"]]`. Only tensors, dicts, lists, tuples and plain values
        such as numbers and strings are described. Any other object gives `[]`.
        """
        if type(value) in COMMON_PLAIN_TYPES:  # a faster form of the test for `PLAIN_TYPES` below
            return [value]
        if isinstance(value, Tensor):
            self.tensors.append(value)
            # A weight that is compressed to int8 gives other outputs, so it is described as "int8".
            return [lossy_copy_name(value) or "tensor"]
        if isinstance(value, dict):
            return list(map(self._collect, value.items()))
        if isinstance(value, list | tuple):
            return list(map(self._collect, value))
        return [value] if isinstance(value, PLAIN_TYPES) else []

    def compute_hash(self, hashes: TensorHashes) -> bytes:
        """A hash of the attributes, the tensors' values and torch's version.

        Any tensor that `hashes` lacks is read and added to it. The others are not read again.
        """
        distinct = {id(tensor): tensor for tensor in self.tensors}.values()
        hashes.add(distinct)
        return hash_of(torch.__version__, self.described, *(hashes[one] for one in distinct))

    def differs_by_assignment(self, later: "ModuleState") -> bool:
        """Whether an attribute or a tensor was replaced by another value before `later` was made.

        A write in place is not noticed, since both states then hold the same tensor.
        """
        # If the number of tensors has changed, `zip` pairs them wrongly. That is harmless, since
        # `described` has an entry for each tensor, and so differs too.
        replaced = [(old, new) for old, new in zip(self.tensors, later.tensors) if old is not new]
        replacements_are_equal = [_have_equal_values(old, new) for old, new in replaced]
        return self.described != later.described or not all(replacements_are_equal)


def _have_equal_values(first: Tensor, second: Tensor) -> bool:
    first_hash, second_hash = hash_each([first, second])
    return first_hash == second_hash
