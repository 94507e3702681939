"""What is frozen in a model at one moment, with checksums of all that should not move."""

from collections.abc import Iterator

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from .._entries import cells_of
from .._model._checksum import checksums
from .._model._paths import Paths, join
from .._model._tree import Tree, own_buffers, present
from .._state._grad_map import require_records
from .._state._hold import is_held
from .._state._lock import LOCK
from .._state._record import Record


class Snapshot:
    def __init__(self, module: nn.Module) -> None:
        self.tree = tree = Tree(module)
        with LOCK:
            self.recorded = require_records(tree)
        self.paths = Paths.of_tree(tree, buffers=True)
        self.params = {self.paths.name_of(param): param for param in tree.params}
        self.trainable = {name: p for name, p in self.params.items() if p.requires_grad}
        #: The modules with a trainable parameter under them.
        self.may_train = tree.above(owner for owner, p, _ in self.recorded if p.requires_grad)
        self.frozen = checksums(
            (name, param)
            for name, param in self.params.items()
            if not param.requires_grad and not nn.parameter.is_lazy(param)
        )
        #: The frozen entries of the trainable parameters, and their checksums.
        cells = {name: split for name, p in self.trainable.items() if (split := cells_of(p))}
        self.regions = {name: split.frozen for name, split in cells.items()}
        self.entries = checksums(
            (name, split.frozen_values(self.params[name])) for name, split in cells.items()
        )
        self.buffer_objects = {
            join(self.paths.name_of(part), name): buffer
            for part in self._still_modules()
            for name, buffer in present(own_buffers(part)).items()
            if not nn.parameter.is_lazy(buffer)
        }
        self.buffers = checksums(self.buffer_objects.items())

    def _still_modules(self) -> Iterator[nn.Module]:
        """The modules whose buffers should not move."""
        tree = self.tree
        with_params = tree.above(owner for owner, _, _ in self.recorded)
        exempt = tree.above(owner for owner, _, r in self.recorded if _lets_buffers_move(r))
        still = set()
        for module in tree.modules:
            if module in with_params:
                frozen = module not in self.may_train and module not in exempt
            else:  # it goes by its parent, unless a freeze has left it out on purpose
                parent = module if module is tree.root else tree.parents[module][0]
                frozen = parent in still and (
                    not is_held(parent) or type(parent) is ParametrizationList
                )
            if frozen or is_held(module):
                still.add(module)
                yield module


def _lets_buffers_move(record: Record) -> bool:
    evals = [freeze.eval for freeze in record.freezes] + [block.eval for block in record.blocks]
    return bool(evals) and not any(evals)
