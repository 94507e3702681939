"""Running code around an optimizer's step, also when the step raises.

torch calls a pre-hook before each step, but it skips the post-hook after an exception. Both hooks
are called by a wrapper that torch puts around the `step` of each optimizer class. That wrapper
reads the real `step` from a variable once the pre-hooks have run, so a pre-hook can put a function
around it there, in time for the very step that is beginning.
"""

from collections.abc import Callable, Iterator
from types import CellType
from typing import Any

from torch.optim import Optimizer

#: All those wrappers share one code object, so wrapping any function shows it.
_WRAPPER_CODE = Optimizer.profile_hook_step(print).__code__
#: The attribute that marks a function which `surround_step` has put in place.
_SURROUNDS = "_freezable_surrounds"


def surround_step(cls: type, decorate: Callable[[Any], Any]) -> bool:
    """Apply a decorator to the real `step` of an optimizer class, inside torch's wrapper.

    The class may inherit its `step` or call `super().step()`, so the `step` of each base class is
    decorated too. A `step` that an earlier call has decorated is skipped. Returns False if neither
    the class nor any base has torch's wrapper.
    """
    cells: list[CellType] = []
    for base in cls.__mro__:
        cells += _step_variables(vars(base).get("step"))
    for cell in cells:
        if not hasattr(cell.cell_contents, _SURROUNDS):
            decorated = decorate(cell.cell_contents)
            vars(decorated)[_SURROUNDS] = True
            cell.cell_contents = decorated
    return bool(cells)


def _step_variables(function: Any) -> Iterator[CellType]:
    """For each of torch's wrappers among a function's decorators, the cell that holds `step`."""
    while function is not None:
        if getattr(function, "__code__", None) is _WRAPPER_CODE:
            for name, cell in zip(_WRAPPER_CODE.co_freevars, function.__closure__):
                if name == "func":  # the wrapper's name for the real `step`
                    yield cell
        function = getattr(function, "__wrapped__", None)
