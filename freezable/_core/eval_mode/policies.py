"""The table of known classes, in which eval mode does more than silence noise and statistics.

It goes by name, so that it imports none of them. The rows for torch are here, and those for other
libraries in `_integrations`. `tests/support/census.txt` says why some such classes have no row.
"""

import weakref
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from ..._torch.private.compiler import constant_when_compiled
from ..._torch.questions import package_of
from . import repairs as _repairs
from .for_call import put_back
from .source import SURVEYED, mode_readers


class Known(NamedTuple):
    """One row. A subclass goes by the nearest of its bases that has one."""

    #: Whether a hold leaves the module's own mode alone. Its children are held all the same.
    keeps_mode: bool = False
    #: With `keeps_mode`, a glob for the class of the whole network around the module. If that is
    #: held, the module is too, so that a frozen network predicts.
    network: str = ""
    #: Forward hooks for while it is held, in a model that would otherwise train.
    hook: Callable[..., Any] | None = None
    after_hook: Callable[..., Any] = put_back
    #: Whether the hooks are there in a model in eval mode too.
    hook_in_eval: bool = False
    #: Whether it can take no forward hook, or would lose a fast path to one and give other outputs.
    takes_no_hooks: bool = False
    #: The methods at which `_doubt` asks. No row sets this: it comes from the class's own code.
    mode_readers: tuple[str, ...] = ()

    def hook_for(self, mode: bool | None) -> Callable[..., Any] | None:
        """`mode` is the one that the module returns to, or None if it is not held."""
        return self.hook if mode or (mode is not None and self.hook_in_eval) else None


#: It is held like any other module.
ORDINARY = Known()
#: It is never held.
KEEPS_MODE = Known(keeps_mode=True)
#: It is held only together with the module that calls it.
PART = Known(keeps_mode=True, network="*")

TABLE: dict[tuple[str, str], Known] = {}
HOOKS_BY_NAME: dict[str, Callable[..., Any]] = {}
#: A module of any class that has one of these attributes is never held.
MODE_KEEPING_ATTRIBUTES: list[str] = []
_known: weakref.WeakKeyDictionary[type[nn.Module], Known] = weakref.WeakKeyDictionary()


def add_rows(package: str, names: str, row: Known) -> None:
    """Each name may be a glob, and may begin with that of the class's file."""
    TABLE.update({(package, name): row for name in names.split()})
    if row.hook:
        HOOKS_BY_NAME[row.hook.__name__] = row.hook


def add_surveyed(*packages: str) -> None:
    """Say that the rows for these packages are complete, so that their source need not be read."""
    SURVEYED.update(packages)


def known(cls: type[nn.Module]) -> Known:
    return _known.get(cls) or _known.setdefault(cls, _look_up(cls))


@constant_when_compiled
def keeps_mode(cls: type[nn.Module]) -> tuple[bool, str]:
    """The first two fields of its row, for a compiler."""
    return known(cls)[:2]


def _look_up(cls: type[nn.Module]) -> Known:
    row = next(filter(None, map(_row_of, cls.__mro__)), None)
    row = row or ORDINARY
    readers = mode_readers(cls)
    return row._replace(mode_readers=readers) if readers else row


def _row_of(cls: type) -> Known | None:
    """The row that names this very class, and not one of its bases."""
    own, name = package_of(cls), f"{cls.__module__}.{cls.__name__}"
    for (package, pattern), row in TABLE.items():
        if package == own and fnmatchcase(name, f"*.{pattern}"):
            return row
    return None


# In eval mode these two take an inference path, after which later layers cannot train.
add_rows(
    "torch",
    "TransformerEncoder",
    Known(hook=_repairs.open_fused_kernel, after_hook=_repairs.close_fused_kernel),
)
add_rows("torch", "TransformerEncoderLayer", PART._replace(takes_no_hooks=True))
add_rows("torch", "ScriptModule", Known(takes_no_hooks=True))
add_rows("torch", "MultiheadAttention", Known(hook=_repairs.keep_attention_finite))
add_rows("torch", "RNNBase", Known(hook=_repairs.let_cudnn_run_backward, hook_in_eval=True))
