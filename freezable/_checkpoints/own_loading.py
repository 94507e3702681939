"""Running the code by which a module loads itself, in a way that can be undone.

Such code is a load hook, `set_extra_state`, or an override of torch's method for loading. It may
write to the module's tensors, resize or replace them, and edit the state dict that it is given.
"""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._selectors import Selection
from .._torch.private.modules import has_extra_state, load_own_state
from .._torch.tree import own_buffers, own_parameters, without_none
from .values import allow_writes_to, copy_into


class LoadOutcome(NamedTuple):
    """What a module's own loading code has reported, and done to the state dict."""

    missing_keys: list[str]
    unexpected_keys: list[str]
    errors: list[str]
    #: The keys that the code has put into the state dict, by renaming others or as defaults.
    added_keys: set[str]
    #: The keys that it has taken out.
    removed_keys: set[str]

    def has_loaded(self, key: str) -> bool:
        """Whether the module's loading code seems to have loaded this key of the module.

        A key does not count if the code has reported it as unexpected. Nor does it count if the
        code has renamed it, since the caller then lists the new key as loaded. We cannot see a
        renaming, so we assume one if the code has removed this key and added any key.
        """
        was_renamed = key in self.removed_keys and bool(self.added_keys)
        return not was_renamed and key not in self.unexpected_keys


def run_loading_code(
    module: nn.Module,
    prefix: str,
    tensors: Iterable[Tensor],
    state: dict[str, Any],
    versions: Mapping[str, Any],
) -> LoadOutcome:
    """Let one module load itself from `state`, without its children.

    Args:
        module: The module.
        prefix: What its keys start with, such as "encoder.0.".
        tensors: The module's own parameters and buffers.
        state: The values for the module and all below it. The module's code may edit this.
        versions: The metadata that `state_dict` has noted for each module's path.
    """
    metadata = dict(versions.get(prefix.removesuffix("."), {}))
    # An earlier `load_state_dict(assign=True)` leaves this flag in the source's metadata. The flag
    # would make torch replace the parameters, and we have to copy into them.
    metadata.pop("assign_to_params_buffers", None)
    given_keys = set(state)
    with allow_writes_to(*tensors):  # enters inference mode if any is an inference tensor
        missing, unexpected, errors = load_own_state(module, state, prefix, metadata)
    return LoadOutcome(
        missing,
        unexpected,
        errors,
        added_keys=state.keys() - given_keys,
        removed_keys=given_keys - state.keys(),
    )


class _SavedTensor(NamedTuple):
    #: The module's dict of parameters, or that of its buffers.
    registry: Any
    name: str
    tensor: Tensor
    values: Tensor

    def restore(self) -> None:
        """Undo a write to the tensor, and also its replacement or resizing."""
        if self.registry.get(self.name) is not self.tensor:
            self.registry[self.name] = self.tensor
        if self.tensor.shape != self.values.shape:
            self.tensor.data = self.values
        else:
            copy_into(self.tensor, self.values)


class ModuleSnapshot:
    """A copy of one module's own state, from before its loading code runs."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._tensors = [
            _SavedTensor(registry, name, tensor, tensor.detach().clone())
            for registry in (own_parameters(module), own_buffers(module))
            for name, tensor in without_none(registry).items()
        ]
        self._extra_state = None
        if has_extra_state(module):
            self._extra_state = copy.deepcopy(module.get_extra_state())
        self._attributes = dict(vars(module))

    def restore_all(self) -> None:
        """Put back the module's tensors, attributes and extra state, after a load has failed.

        This removes nothing, so any tensor or attribute that the loading code has added stays.
        """
        for saved in self._tensors:
            saved.restore()
        vars(self._module).update(self._attributes)
        if has_extra_state(self._module):
            self._module.set_extra_state(self._extra_state)

    def undo_changes_outside(self, selection: Selection) -> None:
        """Undo the loading of tensors and extra state that the user has not selected.

        A module's loading code knows nothing of `selection`, so it may have written to them all.
        The extra state counts as selected if the module is. Plain attributes cannot be selected,
        and we leave them as the code has set them.
        """
        for saved in self._tensors:
            if saved.tensor not in selection:
                saved.restore()
        if has_extra_state(self._module) and self._module not in selection:
            self._module.set_extra_state(self._extra_state)
