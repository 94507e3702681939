"""How the core allows for other libraries, which it does not name. `_integrations` plugs them in.

An *extension point* is a function whose own body is only the default::

    @extension_point
    def whole_size(param):  # in the core
        return param.numel()

    @whole_size.register
    def _size_before_sharding(param):  # in `_integrations`
        return getattr(param, "size_in_that_library", None)
"""

from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class extension_point(Generic[P, R]):
    """Decorates a function for which other files may register implementations.

    A call tries those in turn, and returns the first result that is not None. If there is none, the
    decorated function runs.
    """

    def __init__(self, default: Callable[P, R]) -> None:
        self._default = default
        self.__doc__ = default.__doc__
        self._implementations: list[Callable[P, R | None]] = []

    def register(self, function: Callable[P, R | None]) -> Callable[P, R | None]:
        """Add a function with the same arguments. It returns None where it does not apply."""
        self._implementations.append(function)
        return function

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        for implementation in self._implementations:
            result = implementation(*args, **kwargs)
            if result is not None:
                return result
        return self._default(*args, **kwargs)


def package_of(definition: object) -> str:
    """The top-level package of a class or a function."""
    return str(definition.__module__).partition(".")[0]


def is_a(value: object, *names: str) -> bool:
    """`isinstance` by the name of a class, so that its library need not be imported."""
    return any(base.__name__ in names for base in type(value).__mro__)
