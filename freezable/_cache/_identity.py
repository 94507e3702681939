"""A hash of all in a module that its outputs may depend on: tensors, settings and code.

It is worked out anew for each call. A write through `.data` leaves no other trace, and nor does an
assignment to a config. Equal modules in different processes get the same hash.
"""

import hashlib
import sys
import types
import weakref
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._hooks import is_ours
from .._model._checksum import checksums
from .._model._paths import join
from .._model._tensors import wrapped_by
from .._model._tree import Tree, own_modules, own_parameters, unwrap
from .._model._variables import is_users_own
from .._modes._table import known
from .._overrides import Override, without_overrides
from .._torch._fsdp import is_sharded
from .._torch._modules import BOOKKEEPING, global_forward_hooks, post_hooks, pre_hooks
from ._batches import PLAIN, Uncacheable
from ._code import code_of, constants_in, hash_code, names_reached, variables_of

#: Besides torch's and our own, what Hugging Face and Lightning note on a module while it runs.
_IGNORED = BOOKKEEPING | {"__reduce_ex__", "_output_capturing_hooks_installed"}
_IGNORED |= {"_trainer", "_fabric", "_current_fx_name"}
#: With these, the `forward` of a `LightningModule` depends on its trainer after all.
_PROGRESS = {"trainer", "current_epoch", "global_step"}
_SPECIAL_METHODS = {"__call__", "__getitem__", "__getattr__"}
_CAPTURING = "transformers.utils.output_capturing"


class Live(Exception):
    """A call has to be computed for a reason that needs no warning, such as training."""


class InTrainingMode(Live):
    """Nothing trains, but a part is in training mode. The argument is the name of its class."""


def check_frozen(module: nn.Module) -> None:
    """The quick look, which is all that a module pays while it trains."""
    if any(param.requires_grad for param in module.parameters()):
        raise Live
    for part in Tree(module).modules:
        if part.training and not known(type(part)).keeps_mode:
            raise InTrainingMode(type(part).__name__)


class Identity:
    """Raises `Live` or `Uncacheable` for a module that cannot be cached just now."""

    def __init__(self, root: nn.Module) -> None:
        self._root, self._hooked = root, ""
        self._words: list[object] = [torch.__version__, sys.byteorder, torch.get_default_dtype()]
        #: The objects are kept, since a temporary one's id would be used again.
        self._seen: dict[int, tuple[int, object]] = {}
        #: The names that the user's own classes seem to use in a forward pass, so far.
        self._called = set(_SPECIAL_METHODS)
        self.tensors: list[Tensor] = []
        try:
            self._add(root, "")
            sums = checksums((str(i), tensor) for i, tensor in enumerate(self.tensors))
        except (Live, Uncacheable):
            raise
        except Exception as error:
            raise Uncacheable(
                f"its tensors and attributes cannot all be read ({error}). Cache a part of it"
            ) from error
        if self._hooked or not all(map(_is_our_function, global_forward_hooks())):
            raise Uncacheable(
                f"a hit would skip the forward hook on {self._hooked or 'all modules'}. Remove the "
                "hook, or register it on the cached module itself"
            )
        self.hash = hashlib.sha256(repr((self._words, sums)).encode()).digest()

    def _add(self, value: Any, path: str) -> None:
        kind = type(value)
        if kind in PLAIN:
            return self._words.append(value)
        if kind not in (tuple, list):  # whether two equal lists are one object does not matter
            if id(value) in self._seen:
                return self._words.append((self._seen[id(value)][0],))
            self._seen[id(value)] = len(self._seen), value
        if kind in (tuple, list, dict):
            self._words.append([kind.__name__, len(value)])
            for item in [*value, *value.values()] if kind is dict else value:
                self._add(item, path)
        elif isinstance(value, nn.Module):
            self._add_module(value, path)
        elif isinstance(value, Tensor):
            if value.requires_grad:
                raise Live
            if value.is_meta or is_sharded(value) or wrapped_by(value):
                raise Uncacheable(f"{path!r} is sharded or offloaded. Keep it whole, on a device")
            self.tensors.append(value)
            self._words.append([value.device.type])
            self._add_named(vars(value).items(), path)
        else:
            self._words.append([kind.__qualname__])
            is_class = isinstance(value, type)
            self._add(self._parts_of_class(value) if is_class else _parts(value, path), path)

    def _parts_of_class(self, cls: type) -> object:
        is_module = issubclass(cls, nn.Module)
        if is_module and is_users_own(cls):
            self._called = names_reached(cls, self._called)
        attributes = _class_attributes(cls, self._called if is_module else vars(cls))
        bases = [base for base in cls.__mro__[1:] if base not in nn.Module.__mro__]
        return cls.__module__, cls.__qualname__, attributes, bases

    def _add_module(self, module: nn.Module, path: str) -> None:
        hooks = [*pre_hooks(module).items(), *post_hooks(module).items()]
        for key, hook in hooks if module is not self._root else ():
            if _home(hook) == _CAPTURING:
                if _is_capturing():
                    raise Live
            elif is_ours(key) or _is_our_function(hook):
                if marks := getattr(hook, "marks", None):  # `trim_backward` decides at each call
                    self._words.append(marks.are_needed())
            elif _is_a_setting(hook):
                self._add(hook, path)
            else:
                self._hooked = self._hooked or repr(path)
        if (inner := unwrap(module)) is not module:
            return self._add(inner, path)
        if vars(module).get("_trainer") and _PROGRESS & names_reached(type(module), set()):
            raise Uncacheable("its forward() reads the trainer. Cache a part that does not")
        self._add(type(module), path)
        attributes = [(name, v) for name, v in vars(module).items() if name not in _IGNORED]
        self._add_named(
            [*attributes, *own_parameters(module).items(), *own_modules(module).items()], path
        )

    def _add_named(self, named: Iterable[tuple[str, object]], path: str) -> None:
        for name, value in named:
            if isinstance(value, Override) and (value := without_overrides(value)) is None:
                continue
            if not name.startswith(("_freezable", "_dynamo")):
                self._words.append(name)
                self._add(value, join(path, name))
        self._words.append([])


def _parts(value: Any, path: str) -> object:
    """What an object consists of, in simpler terms."""
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return code_of(value), value.__defaults__, value.__kwdefaults__, cells, variables_of(value)
    if isinstance(value, types.CodeType):
        return hash_code(value)
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.ModuleType):
        return value.__name__, constants_in(value)
    if isinstance(value, types.UnionType):
        return value.__args__
    if isinstance(value, Override):  # another library has wrapped it
        return without_overrides(value)
    if isinstance(value, weakref.ref):
        return value()
    if isinstance(value, torch.device):
        return value.type
    if isinstance(value, torch.fx.Graph):  # its module has the code that was made from it
        return None
    if isinstance(value, set | frozenset):  # their order differs from process to process
        return sorted(value, key=repr)
    try:
        parts = value.__reduce_ex__(4)
    except Exception as error:
        own = vars(type(value))
        is_python = code_of(own.get("__init__")) and type(value).__bases__ == (object,)
        if is_python and "__slots__" not in own:  # such as Accelerate's wrapper of `forward`
            return type(value), vars(value)
        raise Uncacheable(
            f"it is not possible to tell when the {type(value).__name__} in {path!r} changes. Keep "
            "that out of the module's attributes and of the global dicts that it reads whole, or "
            "cache a part that does not have it"
        ) from error
    if isinstance(parts, str):
        return parts
    # The fourth and the fifth are iterators over the items of a list and of a dict.
    return [list(part) if i in (3, 4) and part else part for i, part in enumerate(parts)]


def _class_attributes(cls: type, called: Container[str]) -> list[object]:
    """The settings and the code of a class."""
    found: list[object] = []
    for name, value in vars(cls).items():
        if code := code_of(value):
            found += name, code, getattr(value, "__defaults__", None)
            found.append(getattr(value, "__kwdefaults__", None))
            if name in _SPECIAL_METHODS or not name.startswith("__"):
                found += variables_of(value, name in called)
        elif not (name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__")):
            is_foreign_class = isinstance(value, type) and not is_users_own(value)
            found += name, value.__qualname__ if is_foreign_class else value
    return found


def _home(hook: object) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def _is_our_function(hook: object) -> bool:
    return _home(hook).startswith("freezable.")


def _is_a_setting(hook: object) -> bool:
    """Whether it only derives a weight, as in pruning, or marks embeddings for checkpointing."""
    is_mark = getattr(hook, "__name__", "").startswith("make_inputs_require_grad")
    return _home(hook).startswith(("transformers.", "peft.") if is_mark else "torch.nn.utils.")


def _is_capturing() -> bool:
    """Whether a Hugging Face model further up is collecting hidden states through its hooks."""
    collector = getattr(sys.modules[_CAPTURING], "_active_collector", None)
    return collector is not None and bool(collector.get())
