"""Looking classes up in the table of known classes, and applying what it says."""

import weakref
from collections.abc import Callable
from fnmatch import fnmatchcase

from torch import Tensor, nn

from .._model._code import identifiers
from .._model._tree import Tree, own_buffers, present
from .._torch._compiler import constant_when_compiled
from ._table import ALWAYS, LOSS_KEYWORDS, ORDINARY, TABLE, WANTS_NOISE, WITHOUT_HOST, Known

#: The attributes in which Hugging Face's layers and torch's `checkpoint_wrapper` keep the function
#: that checkpoints them.
LAYERS_CHECKPOINT, WRAPPERS_CHECKPOINT = "_gradient_checkpointing_func", "checkpoint_fn"
#: The cause of the warning that a hold may change what a module computes.
DOUBTFUL_HOLD = "doubtful hold"

_LIBRARIES = {package for package, _ in TABLE}
#: Stands for a glob that matches the classes that users write themselves.
_USERS_OWN = "?"


def _package_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _row_of(cls: type) -> Known | None:
    """The row that names this very class, and not one of its bases."""
    own, name = _package_of(cls), f"{cls.__module__}.{cls.__name__}"
    for (package, pattern), row in TABLE.items():
        if package == own and fnmatchcase(name, f"*.{pattern}"):
            return row
    return None


def _settles(row: Known) -> bool:
    """Whether a row says all that a hold does to its class, and to the subclasses of that."""
    return bool(row.spared or row.flag_setters or row is ORDINARY)


def is_judged(cls: type[nn.Module]) -> bool:
    return _settles(known(cls))


def _look_up(cls: type[nn.Module]) -> Known:
    row = next(filter(None, map(_row_of, cls.__mro__)), None)
    if row and _settles(row):
        return row
    return (row or ORDINARY)._replace(may_drop_loss=_names_loss(cls))


_known: weakref.WeakKeyDictionary[type[nn.Module], Known] = weakref.WeakKeyDictionary()


def known(cls: type[nn.Module]) -> Known:
    return _known.get(cls) or _known.setdefault(cls, _look_up(cls))


@constant_when_compiled
def when_spared(cls: type[nn.Module]) -> str:
    return known(cls).spared


def _names_loss(cls: type[nn.Module]) -> bool:
    names = identifiers(getattr(cls, "forward", None))
    return "training" in names and any("loss" in name.lower() for name in names)


def host_of(tree: Tree, module: nn.Module, kind: str = WITHOUT_HOST) -> nn.Module | None:
    """The nearest ancestor whose class matches a glob, looking through lists and dicts.

    If there is none, the user may have built a network of their own around the module. The host is
    then the nearest ancestor whose class comes from no library that the table knows.
    """
    host = tree.parent(module)
    while host is not None and not _is_host(type(host), kind):
        host = tree.parent(host)
    if host is None and kind not in (ALWAYS, _USERS_OWN):
        return host_of(tree, module, _USERS_OWN)
    return host


@constant_when_compiled
def _is_host(cls: type[nn.Module], kind: str) -> bool:
    if cls in (nn.ModuleList, nn.ModuleDict):
        return False
    if kind == _USERS_OWN:
        return cls is nn.Module or _package_of(cls) not in _LIBRARIES
    return kind == WITHOUT_HOST or any(fnmatchcase(base.__name__, kind) for base in cls.__mro__)


def without_spared(
    tree: Tree,
    held: set[nn.Module],
    spared: dict[nn.Module, str],
    was_held: Callable[[nn.Module], bool],
) -> set[nn.Module]:
    """Leave out what the table spares. A module whose host is above the tree stays as it was."""
    free = [module for module in tree.modules if WANTS_NOISE in module.__dict__] if held else []
    for module, when in spared.items():
        host = host_of(tree, module, when)
        if not (was_held(module) if host is None else host in held):
            free.append(module)
    kept = set(held)
    for module in free:
        kept.discard(module)
    return kept


def unread_keywords(cls: type[nn.Module]) -> tuple[str, ...]:
    """The keywords that change no sample's output. A user's subclass may read any."""
    return LOSS_KEYWORDS.get(_package_of(cls), ())


def statistics_of(module: nn.Module) -> dict[str, Tensor]:
    """The running statistics of BatchNorm, and of the layers that name theirs as it does."""
    return {k: b for k, b in present(own_buffers(module)).items() if k.startswith("running_")}


def future_ties(tree: Tree) -> list[set[Tensor]]:
    """The parameters that Hugging Face's `from_pretrained` will tie once it has built the model."""
    ties: dict[Tensor, set[Tensor]] = {}
    for module in tree.modules if tree.slots and tree.slots[-1][2].is_meta else ():
        if declared := vars(module).get("all_tied_weights_keys"):
            params = dict(module.named_parameters(remove_duplicate=False))
            for target, source in declared.items():
                if target in params and source in params:
                    ties.setdefault(params[source], {params[source]}).add(params[target])
    return list(ties.values())
