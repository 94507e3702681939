"""What `verify` notes of a model before a step, and again after it.

Copies of the frozen weights would double their memory, so a snapshot keeps checksums.

A parameter's *flag* is its `requires_grad`. Its *record* lists the `freeze` calls and the open
`as_frozen()` *blocks* that cover it. A module is *held* if we keep it in eval mode, whatever
`train()` asks for.
"""

from collections.abc import Container

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from ..._core.eval_mode.hold import is_held
from ..._core.grad_map import ensure_records
from ..._core.record import Record
from ..._core.transaction import LOCK
from ..._memory.hashes.checksum import checksums
from ..._torch.paths import Paths, join
from ..._torch.tree import Tree, own_buffers, without_none
from ..._training.entries.cells import Cells, frozen_cells_of


class Snapshot:
    """A model's flags, and checksums of all that should not change, by path."""

    def __init__(self, module: nn.Module) -> None:
        self.tree = Tree(module)
        with LOCK:
            #: For each parameter, the tuple `(owner, param, record)`. The owner is its module.
            #: `ensure_records` makes the missing records, so no check has to allow for None.
            self.recorded = ensure_records(self.tree)
        self.paths = Paths.of_tree(self.tree, buffers=True)

        self.params = {self.paths.name_of(param): param for param in self.tree.params}
        self.dtypes = {name: param.dtype for name, param in self.params.items()}
        self.trainable_params = {
            name: param for name, param in self.params.items() if param.requires_grad
        }
        #: The modules with a trainable parameter anywhere under them.
        self.modules_with_trainable_params = self.tree.with_ancestors(
            owner for owner, param, _ in self.recorded if param.requires_grad
        )
        self.frozen_param_checksums = checksums(self._frozen_params().items())

        partly_frozen = self._cells_of_partly_frozen_params()
        #: A trainable parameter may have frozen entries, such as some rows of an embedding. This
        #: maps the name of each such parameter to the region that is frozen.
        self.frozen_regions = {name: cells.frozen for name, cells in partly_frozen.items()}
        self.frozen_entry_checksums = checksums(
            (name, cells.frozen_values(self.params[name])) for name, cells in partly_frozen.items()
        )

        self.frozen_buffers = self._buffers_of(self._modules_with_frozen_buffers())
        self.frozen_buffer_checksums = checksums(self.frozen_buffers.items())

    def has_module(self, module: nn.Module | None) -> bool:
        return module in self.tree.parents

    def module_at(self, path: str) -> nn.Module:
        module: nn.Module = self.paths.objects[self.paths.by_name[path]]
        return module

    def modules_with_params(self) -> Container[nn.Module]:
        """The modules with any parameter under them."""
        return self.tree.with_ancestors(owner for owner, _, _ in self.recorded)

    def _frozen_params(self) -> dict[str, Tensor]:
        """The parameters whose flag is off, apart from lazy ones, which have no values yet."""
        return {
            name: param
            for name, param in self.params.items()
            if not param.requires_grad and not nn.parameter.is_lazy(param)
        }

    def _cells_of_partly_frozen_params(self) -> dict[str, Cells]:
        """For each trainable parameter with some entries frozen, the `Cells` that say which."""
        all_cells = {name: frozen_cells_of(param) for name, param in self.trainable_params.items()}
        return {name: cells for name, cells in all_cells.items() if cells}

    def _buffers_of(self, modules: list[nn.Module]) -> dict[str, Tensor]:
        """The modules' own buffers by path, apart from lazy ones."""
        return {
            join(self.paths.name_of(module), name): buffer
            for module in modules
            for name, buffer in without_none(own_buffers(module)).items()
            if not nn.parameter.is_lazy(buffer)
        }

    def _modules_with_frozen_buffers(self) -> list[nn.Module]:
        """The modules whose buffers should not change: those that are held or wholly frozen.

        A freeze with `eval=False` lets buffers change. So the modules that contain the parameters
        of such a freeze are exempt, unless those modules are held.
        """
        tree = self.tree
        with_params = self.modules_with_params()
        exempt = tree.with_ancestors(
            owner for owner, _, record in self.recorded if _lets_buffers_move(record)
        )
        frozen: set[nn.Module] = set()
        for module in tree.modules:  # each comes after its parent
            if is_held(module):
                is_frozen = True
            elif module in with_params:
                trains = module in self.modules_with_trainable_params
                is_frozen = not trains and module not in exempt
            else:  # a module without parameters is frozen if its parent is
                is_frozen = tree.parent(module) in frozen and not _was_left_out_of_freeze(
                    module, tree
                )
            if is_frozen:
                frozen.add(module)
        return [module for module in tree.modules if module in frozen]


def _was_left_out_of_freeze(module: nn.Module, tree: Tree) -> bool:
    """Whether a freeze has left this module out on purpose, as `exclude=` does.

    The sign is that the module's parent is held, and the module is not.
    """
    parent = tree.parent(module)
    if type(parent) is ParametrizationList:
        # Such a list owns a weight, and its children are the parametrizations, such as a spectral
        # norm. A freeze of the weight holds only the list, without meaning to leave them out.
        return False
    return parent is not None and is_held(parent) and not is_held(module)


def _lets_buffers_move(record: Record) -> bool:
    """Whether a parameter is under freezes or blocks, and all of them have `eval=False`."""
    if not record.freezes and not record.blocks:
        return False
    # A freeze's `eval` may be None, which counts as True. A block's `eval` is always a bool.
    freezes_allow_it = all(freeze.eval is False for freeze in record.freezes)
    blocks_allow_it = not any(block.eval for block in record.blocks)
    return freezes_allow_it and blocks_allow_it
