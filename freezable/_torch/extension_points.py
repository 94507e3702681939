"""How the core asks about other libraries, which it does not name. `_integrations` answers.

@Question
def whole_size(param):  # in the core
    return param.numel()

@whole_size.answer
def _size_before_sharding(param):  # in `_integrations`
    return getattr(param, "size_in_that_library", None)
"""

from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Question(Generic[P, R]):
    """Decorates a function whose result another library may change.

    The first answer that is not None counts. If there is none, the function itself does.
    """

    def __init__(self, default: Callable[P, R]) -> None:
        self._default = default
        self.__doc__ = default.__doc__
        self._answers: list[Callable[P, R | None]] = []

    def answer(self, function: Callable[P, R | None]) -> Callable[P, R | None]:
        """Register a function with the same arguments. It returns None if it has no answer."""
        self._answers.append(function)
        return function

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        for answer in self._answers:
            result = answer(*args, **kwargs)
            if result is not None:
                return result
        return self._default(*args, **kwargs)


def package_of(definition: object) -> str:
    """The top-level package of a class or a function."""
    return str(definition.__module__).partition(".")[0]


def is_a(value: object, *names: str) -> bool:
    """`isinstance` by the name of a class, so that its library need not be imported."""
    return any(base.__name__ in names for base in type(value).__mro__)
