"""Replacing a method on one module, for the calls that no hook of torch's sees.

    def announce(module, original, mode=True):
        print("train", mode)
        return original(mode)

    Override(module, "train", announce).install(module)

A plain `module.train = ...` would make a reference cycle, and a copy of the module would go on
calling the original. `Override` avoids the first, and `Copier` the second.
"""

import copyreg
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from .._errors import FreezableError

_REDUCE = "__reduce_ex__"
#: The function by which `copy` and `pickle` usually make the object that they then fill.
_MAKE_EMPTY_OBJECT = vars(copyreg)["__newobj__"]
#: The name of every method that has had an override, on any module.
_names = {"train"}


class Override:
    """Stands in a module's `__dict__` for one of its methods, between `install` and `remove`.

    A call becomes `function(module, original, *args, **kwargs)`, where `original` is the method
    that the module would have without this override. Overrides of one name stack, and can be
    removed in any order. The reference to the module is weak, so there is no reference cycle.

    Copies and pickles of the module get an override of their own if `survives_copy` is set, in
    which case `function` must be one that pickle can name. Otherwise they get the original method.
    """

    function: Callable[..., Any]
    #: What the instance had under this name before, if anything.
    previous_method: Any = None
    survives_copy = False
    _copier: "Copier | None" = None

    def __init__(
        self,
        module: nn.Module,
        name: str,
        function: Callable[..., Any],
        survives_copy: bool = False,
    ) -> None:
        self.module_ref: Callable[[], Any] = weakref.ref(module)
        self.name = name
        self.function = function
        self.survives_copy = survives_copy
        _names.add(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module_ref()
        if module is None:
            raise FreezableError(
                f"The module was freed before its {self.name}() could run. Keep it in a variable."
            )
        return self.function(module, self.original(module), *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainers look up which arguments a `forward` takes."""
        return inspect.signature(self.original(self.module_ref()))

    @property
    def __code__(self) -> object:
        """`torch.export` asks a `forward` for this, to tell the model's frames from its own."""
        method = self.previous_method or getattr(type(self.module_ref()), self.name)
        return method.__code__

    @property
    def __func__(self) -> Callable[..., Any]:
        """This override as a function that takes the module first, like a method's `__func__`.

        accelerate 1.x wraps `forward.__func__` in autocast, and binds the result to the module. If
        there were no `__func__`, it would wrap the override itself. A copy of the model would then
        run the `forward` of the model that it was copied from.
        """
        if self.previous_method is None:
            inner = getattr(type(self.module_ref()), self.name)
        else:
            # If the previous method is a `partial`, say, this raises `AttributeError`. accelerate's
            # `hasattr` then finds no `__func__`, as it would without this override.
            inner = self.previous_method.__func__

        @functools.wraps(inner)
        def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if module is self.module_ref():
                return self(*args, **kwargs)
            return inner(module, *args, **kwargs)  # a copy, which this override does not serve

        return method

    def original(self, module: nn.Module) -> Any:
        """The bound method that the module would have without this override, or None."""
        if self.previous_method is not None:
            return self.previous_method
        method = getattr(type(module), self.name, None)
        if method is None:
            return None
        return functools.partial(method, module)

    def install(self, module: nn.Module) -> None:
        """Put this on top of whatever the module has under its name, unless it is there already.

        The module also gets a `Copier`. Without one, the overrides in a shallow copy of the module
        would still act on this module.
        """
        # For speed, this and `remove` avoid calling helpers: a freeze runs them for each module.
        attributes = module.__dict__
        name = self.name
        if name in attributes:
            if self in stack_of(attributes[name]):
                return
            self.previous_method = attributes[name]
        attributes[name] = self

        if _REDUCE not in attributes:
            # An override may be installed many times, once for each `as_frozen()` block. It makes
            # its copier only the first time.
            self._copier = self._copier or _new_copier(module)
            if self._copier is not None:
                attributes[_REDUCE] = self._copier
        elif type(attributes[_REDUCE]) is Copier:  # an earlier override has brought it
            attributes[_REDUCE].module_has_several_overrides = True

    def remove(self, module: nn.Module) -> None:
        """Take this out of the module's stack, and the `Copier` too if no override is left."""
        attributes = module.__dict__
        was_on_top = attributes.get(self.name) is self
        if not was_on_top:  # it lies under other overrides, or is not installed
            self._unlink_from(overrides_of(module, self.name))
        elif self.previous_method is None:
            del attributes[self.name]
        else:
            attributes[self.name] = self.previous_method
            self.previous_method = None

        copier = attributes.get(_REDUCE)
        if type(copier) is Copier:
            # In the usual case, this saves searching the attributes for other overrides.
            was_the_only_one = was_on_top and not copier.module_has_several_overrides
            if was_the_only_one or not _has_overrides(attributes):
                del attributes[_REDUCE]

    def _unlink_from(self, stack: list["Override"]) -> None:
        """Have the override above this one call what lies under this one."""
        for above in stack:
            if above.previous_method is self:
                above.previous_method = self.previous_method
                self.previous_method = None

    def remove_if_alive(self) -> None:
        """Remove this from its module, if that still exists. The caller needs no reference."""
        module = self.module_ref()
        if module is not None:
            self.remove(module)

    def copy_to(self, twin: nn.Module) -> None:
        """Give a shallow copy of the module an override of its own in place of this one."""
        Override(twin, self.name, self.function, survives_copy=True).install(twin)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Copy or pickle this. If `survives_copy` is not set, the result is the original method."""
        if not self.survives_copy:
            return self._reduce_to_original_method()
        state = (self.module_ref(), self.name, self.function, self.previous_method)
        return object.__new__, (Override,), state

    def _reduce_to_original_method(self) -> tuple[Any, ...]:
        """What to tell pickle so that this loads as the method that it overrides, or as None.

        Usually the module's `Copier` drops an override without `survives_copy` before pickle sees
        it. This method runs if the override lies under one that has `survives_copy`, or if the
        module bypasses the `Copier` by copying its own `__dict__`.
        """
        original = self.original(self.module_ref())
        if original:
            # A `partial` with no arguments acts as the function that it wraps.
            return functools.partial, (original,)
        return type(None), ()  # `NoneType()` is None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        module, name, function, self.previous_method = state
        Override.__init__(self, module, name, function, survives_copy=True)
        self.add_copier_after_load(module)

    def add_copier_after_load(self, module: nn.Module) -> None:
        """Give a deep-copied or unpickled module a `Copier`, as `install` would have done.

        Copy and pickle put this override straight into the new module's `__dict__`. They do not
        call `install`, and the old module's `Copier` leaves itself out of the copy.
        """
        # A class with its own `__reduce__`, as in fx, may rebuild the module without this override.
        # Give such a module no copier. It is `remove` that takes a copier off, and nobody would
        # call `remove` on a module that has no override.
        if type(module).__reduce__ is not object.__reduce__:
            return
        copier = self._copier = _new_copier(module)
        if copier is not None:
            installed = vars(module).setdefault(_REDUCE, copier)
            installed.module_has_several_overrides = True  # other overrides may have come along too


class AfterNextCall(Override):
    """Lets one call of the method through, removes itself, and then calls `function(module)`."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module_ref()
        original = self.original(module)
        self.remove(module)
        result = original(*args, **kwargs)
        self.function(module)
        return result


def stack_of(method: object) -> list[Override]:
    """The overrides in one entry of a module's `__dict__`, from the outermost inwards."""
    stack = []
    while isinstance(method, Override):
        stack.append(method)
        method = method.previous_method
    return stack


def without_overrides(method: object) -> Any:
    """What an entry of a module's `__dict__` was before our overrides, or None."""
    while isinstance(method, Override):
        method = method.previous_method
    return method


def overrides_of(module: nn.Module, name: str) -> list[Override]:
    """Our overrides of one of the module's methods, from the outermost inwards."""
    return stack_of(module.__dict__.get(name))


def find_override(module: nn.Module, name: str, function: Callable[..., Any]) -> Override | None:
    """The override of this method that calls `function`, if the module has one."""
    for override in overrides_of(module, name):
        if override.function is function:
            return override
    return None


def ensure_override(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    """Add an override that copies do not get, unless the module has it already."""
    if find_override(module, name, function) is None:
        Override(module, name, function).install(module)


def remove_override(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    """Take off the override of this method that calls `function`, if the module has one."""
    override = find_override(module, name, function)
    if override is not None:
        override.remove(module)


def toggle_override(module: nn.Module, name: str, function: Callable[..., Any], on: bool) -> None:
    """Have `function` override the method if `on`, and not otherwise. Copies keep the override."""
    if not on:
        remove_override(module, name, function)
    elif find_override(module, name, function) is None:
        Override(module, name, function, survives_copy=True).install(module)


def when_filled(module: nn.Module, callback: Callable[[nn.Module], None]) -> None:
    """Call back once copy or pickle has given a new module its attributes."""
    if "_modules" in vars(module):  # it has them already
        callback(module)
        return
    # Copy and pickle fill the module by calling its `__setstate__`. They look that method up on the
    # instance, so they find this override.
    AfterNextCall(module, "__setstate__", callback).install(module)


def _has_overrides(attributes: dict[str, Any]) -> bool:
    """Whether a module's `__dict__` has any override in it."""
    for name in attributes.keys() & _names:  # noqa: SIM110, as `any` would take longer
        if isinstance(attributes[name], Override):
            return True
    return False


class Copier:
    """A module's `__reduce_ex__` while it has overrides. Copy and pickle look for it there.

    It leaves out the overrides without `survives_copy`. It also gives a shallow copy overrides of
    its own, since the ones in the copied `__dict__` would act on the original module.
    """

    __slots__ = ("module_has_several_overrides", "module_ref")

    def __init__(self, module: nn.Module) -> None:
        self.module_ref: Callable[[], Any] = weakref.ref(module)
        #: Whether the module may have several overrides. If not, removing one needs no search.
        self.module_has_several_overrides = False

    def __call__(self, protocol: int) -> Any:
        """Tell copy or pickle how to rebuild the module, by editing what the module's class says.

        We take the overrides without `survives_copy` out of the attributes. If the class makes the
        empty copy in the usual way, we also swap in a function that gives a shallow copy overrides
        of its own once the copy is filled.
        """
        module: Any = self.module_ref()
        # Pickle's protocol: a function that makes the object, its arguments, and then the state.
        make, args, *state_and_rest = module.__class__.__reduce_ex__(module, protocol)
        if state_and_rest and isinstance(state_and_rest[0], dict):  # usually the `__dict__`
            state_and_rest[0] = _attributes_for_copy(state_and_rest[0])
        if args and isinstance(args[0], dict):  # an fx module passes its attributes here
            args = (_attributes_for_copy(args[0]), *args[1:])
        if make is _MAKE_EMPTY_OBJECT:
            make = _make_empty_module_with_own_overrides
        return make, args, *state_and_rest

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (Copier,), [self.module_ref()]

    def __setstate__(self, state: list[nn.Module]) -> None:
        self.module_ref = weakref.ref(state[0])
        self.module_has_several_overrides = True


def _new_copier(module: nn.Module) -> Copier | None:
    """Make a `Copier` for the module, unless its class has a `__copy__` of its own.

    Such a method may put the same `Copier` into the copy. Pickling that copy would then save the
    original module instead. So such a module gets no `Copier`, and its shallow copies may share its
    overrides. An fx module is safe, as its `__copy__` builds a new module from the graph.
    """
    has_own_copy_method = hasattr(type(module), "__copy__")
    if has_own_copy_method and not isinstance(module, fx.GraphModule):
        return None
    return Copier(module)


def _attributes_for_copy(attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes that a copy of the module should get. The `Copier` is not among them.

    Overrides without `survives_copy` are taken off the top of each stack. If such an override lies
    under one that survives, it stays for now. Its own `__reduce_ex__` keeps it out of a deep copy
    or a pickle, and `_take_over_overrides` removes it from a shallow copy.
    """
    kept = {name: value for name, value in attributes.items() if name != _REDUCE}
    for name in _names & kept.keys():
        if not isinstance(kept[name], Override):
            continue
        method = _outermost_that_survives_copy(kept[name])
        if method is None:
            del kept[name]  # the class's own method applies again
        else:
            kept[name] = method
    return kept


def _outermost_that_survives_copy(method: object) -> object:
    """Peel off the overrides that copies lack, and return what lies under them, if anything."""
    while isinstance(method, Override) and not method.survives_copy:
        method = method.previous_method
    return method


def _make_empty_module_with_own_overrides(cls: Any, *args: object) -> Any:
    """Make the empty module that `copy` then fills, and give it overrides of its own later."""
    twin = cls.__new__(cls, *args)
    when_filled(twin, _take_over_overrides)
    return twin


# Only `copy` is meant to call that function. For a function of this name, pickle writes its NEWOBJ
# instruction instead of a reference, so no pickle refers to the function.
_make_empty_module_with_own_overrides.__name__ = "__newobj__"


def _take_over_overrides(twin: nn.Module) -> None:
    """Take from a shallow copy the overrides that still act on the module it was copied from.

    The copy gets a new override of its own for each one that has `survives_copy`.
    """
    attributes = vars(twin)
    for name in _names & attributes.keys():
        stack = stack_of(attributes[name])
        if not stack or stack[0].module_ref() is twin:  # a deep copy has its own already
            continue
        method_under_stack = without_overrides(attributes.pop(name))
        if method_under_stack is not None:  # the instance had a method of its own
            attributes[name] = method_under_stack
        for override in reversed(stack):  # innermost first, to keep their order
            if override.survives_copy:
                override.copy_to(twin)
