"""What `torch.compile` has to be told."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn

F = TypeVar("F", bound=Callable[..., Any])

#: Torch 2.6 does not look at a parameter again while its module's dict is untouched, and so
#: runs the graph that it made for the old `requires_grad` flags. Torch 2.13 does look.
COMPILER_MISSES_FLAG_CHANGES = torch.__version__ < "2.13"


def make_compiled_code_recheck_flags(modules: Iterable[nn.Module]) -> None:
    """Make compiled code check `requires_grad` again on the parameters of these modules.

    Older versions of torch skip that check unless a module's dict of parameters has been modified.
    So we modify each dict in a way that leaves its contents as they were.
    """
    for module in modules:
        own = module._parameters
        if not isinstance(own, dict) or not own:  # a scripted module has no real dict
            continue
        # Set one entry to None and back in a single `update`, so that no other thread sees None.
        name, param = next(iter(own.items()))
        own.update([(name, None), (name, param)])


def constant_when_compiled(function: F) -> F:
    """Does what `torch.compiler.assume_constant_result` does, without importing the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@functools.cache
def untraced(function: Callable[..., Any]) -> Any:
    """Keep a function out of compiled code. Call this late, because it imports the compiler."""
    return torch.compiler.disable(function)  # type: ignore[no-untyped-call]
