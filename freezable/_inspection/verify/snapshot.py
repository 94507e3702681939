"""What `verify` notes of a model before a step, and again after it.

Copies of the frozen weights would double their memory, so a snapshot keeps checksums.

A parameter's *flag* is its `requires_grad`. Its *record* lists the `freeze` calls and the open
`as_frozen()` *blocks* that cover it. A module is *held* if we keep it in eval mode, whatever
`train()` asks for.
"""

from collections.abc import Container, Iterator

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from ..._core.eval_mode.hold import is_held
from ..._core.grad_map import require_records
from ..._core.record import Record
from ..._core.transaction import LOCK
from ..._memory.hashes.checksum import checksums
from ..._torch.paths import Paths, join
from ..._torch.tree import Tree, own_buffers, without_none
from ..._training.entries.cells import cells_of


class Snapshot:
    """A model's flags, and checksums of all that should not change, by path."""

    def __init__(self, module: nn.Module) -> None:
        self.tree = Tree(module)
        with LOCK:
            #: Each parameter as a tuple of its module, itself and its record.
            self.recorded = require_records(self.tree)
        self.paths = Paths.of_tree(self.tree, buffers=True)
        self.params = {self.paths.name_of(param): param for param in self.tree.params}
        self.dtypes = {name: param.dtype for name, param in self.params.items()}
        self.trainable = {name: param for name, param in self.params.items() if param.requires_grad}
        #: The modules with a trainable parameter under them.
        self.may_train = self.tree.with_ancestors(
            owner for owner, param, _ in self.recorded if param.requires_grad
        )
        #: The checksums of the frozen parameters.
        self.frozen = checksums(
            (name, param)
            for name, param in self.params.items()
            if not param.requires_grad and not nn.parameter.is_lazy(param)
        )

        # A parameter has `cells` only if some of its elements, such as rows, are frozen.
        partly_frozen = {}
        for name, param in self.trainable.items():
            cells = cells_of(param)
            if cells:
                partly_frozen[name] = cells
        #: Which elements of the trainable parameters are frozen, and the checksums of those.
        self.regions = {name: cells.frozen for name, cells in partly_frozen.items()}
        self.entries = checksums(
            (name, cells.frozen_values(self.params[name])) for name, cells in partly_frozen.items()
        )

        #: The buffers that should not change, and their checksums.
        self.buffer_objects = {
            join(self.paths.name_of(part), name): buffer
            for part in self._modules_with_frozen_buffers()
            for name, buffer in without_none(own_buffers(part)).items()
            if not nn.parameter.is_lazy(buffer)
        }
        self.buffers = checksums(self.buffer_objects.items())

    def module_at(self, path: str) -> nn.Module:
        module: nn.Module = self.paths.objects[self.paths.by_name[path]]
        return module

    def modules_with_params(self) -> Container[nn.Module]:
        """The modules with any parameter under them."""
        return self.tree.with_ancestors(owner for owner, _, _ in self.recorded)

    def _modules_with_frozen_buffers(self) -> Iterator[nn.Module]:
        """The modules whose buffers should not change: those that are held or wholly frozen.

        A freeze with `eval=False` lets buffers change, so it exempts the modules above its
        parameters, unless they are held.
        """
        tree = self.tree
        with_params = self.modules_with_params()
        exempt = tree.with_ancestors(
            owner for owner, _, record in self.recorded if _lets_buffers_move(record)
        )
        found = set()
        for module in tree.modules:
            if module in with_params:
                is_frozen = module not in self.may_train and module not in exempt
            elif module is tree.root:
                is_frozen = False  # it has neither parameters nor a parent to go by
            else:
                # A module without parameters goes by its parent. But if the parent is held and the
                # module is not, then a freeze has left it out on purpose. A `ParametrizationList`
                # is the exception: it owns the weight, so freezing just that is enough to hold it.
                parent = tree.parents[module][0]
                follows_parent = not is_held(parent) or type(parent) is ParametrizationList
                is_frozen = parent in found and follows_parent
            if is_frozen or is_held(module):
                found.add(module)
                yield module


def _lets_buffers_move(record: Record) -> bool:
    """Whether a parameter is under freezes or blocks, and all of them have `eval=False`."""
    any_with_eval = [freeze.eval is not False for freeze in record.freezes]
    any_with_eval += [block.eval for block in record.blocks]
    return bool(any_with_eval) and not any(any_with_eval)
