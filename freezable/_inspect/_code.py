"""What the methods of a module's class do with its attributes, as far as their code shows."""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType

from torch import nn

from .._model._code import function_in, with_inner
from .._model._variables import is_users_own, outside_of

#: These never run as a part of a forward pass.
_NOT_IN_A_CALL = {"__init__", "train", "eval", "extra_repr", "reset_parameters"}


def reads_mode(cls: type[nn.Module]) -> bool:
    """Whether a method that torch did not write looks at `training`."""
    return any("training" in (*code.co_names, *code.co_consts) for code in _code_of(cls))


def derives(cls: type[nn.Module], name: str) -> bool:
    """Whether each method that uses this attribute assigns it first, so that it has no memory."""
    users = [code for code in _code_of(cls) if name in (*code.co_names, *code.co_consts)]
    first_uses = {
        next((step.opname for step in dis.get_instructions(code) if step.argval == name), None)
        for code in users
    }
    return first_uses == {"STORE_ATTR"}


def functions_of(cls: type[nn.Module]) -> list[FunctionType]:
    """Its methods and properties, and the user's own functions that those name or wrap."""
    bases = [base for base in cls.__mro__ if base.__module__.partition(".")[0] != "torch"]
    members = [m for base in bases for name, m in vars(base).items() if name not in _NOT_IN_A_CALL]
    pending, found = list(map(function_in, members)), dict[FunctionType, None]()
    while pending:
        function = inspect.unwrap(pending.pop())
        if type(function) is FunctionType and function not in found:
            found[function] = None
            named = (one.value for one in outside_of(function) if type(one.value) is FunctionType)
            pending += filter(is_users_own, named)
    return list(found)


def _code_of(cls: type[nn.Module]) -> Iterator[CodeType]:
    for function in functions_of(cls):
        yield from with_inner(function.__code__)
