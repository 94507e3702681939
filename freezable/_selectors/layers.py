"""Finding the layers of a model, for the features that treat them one by one.

A user may name the module that lists them, as in "blocks", or the layers themselves, as in
["layer1", "layer2"].

A path is given by its position in `Paths.names`. A shared module has several paths, and the
earliest is its *first name*.
"""

from torch import Tensor, nn

from .._errors import FreezableError, listing
from .._torch.paths import Paths
from .forms import Selector
from .selection import Selection


def find_layers(paths: Paths, layers: Selector, caller: str) -> list[int]:
    """The paths of the layers that the selector `layers` means.

    If the selector picks one module, the layers are that module's children. If it picks several
    modules, they are the layers themselves, but a `ModuleList` among them stands for its children.
    Modules with no parameters do not count. `caller` names the public function in the error.
    """
    picked = _outermost(paths, Selection(paths, [layers]))
    candidates: list[int] = []
    for i in picked:
        stands_for_children = len(picked) == 1 or _is_list_of_layers(paths, i)
        if stands_for_children:
            # A shared layer, as in `ModuleList([layer] * 12)`, counts once, under its first name.
            candidates += [child for child in paths.children(i) if _is_first_name(paths, child)]
        else:
            candidates.append(i)
    found = [i for i in candidates if _has_parameters_under(paths, i)]
    if not found:
        names = listing(paths.names[i] for i in picked) or "nothing"
        raise FreezableError(
            f"{caller} finds no layers with parameters in {names}. Name the module that lists "
            "them, as in 'blocks', or the layers themselves, as in ['layer1', 'layer2']."
        )
    return found


def _outermost(paths: Paths, selection: Selection) -> list[int]:
    """The selected paths that lie under no other selected path. Each object is listed once."""
    picked: list[int] = []
    for i, part in enumerate(paths.objects):
        # Paths are in depth-first order, so only the latest pick can contain path `i`.
        if picked and i in paths.subtree(picked[-1]):
            continue
        if part in selection and _is_first_name(paths, i):
            picked.append(i)
    return picked


def _is_first_name(paths: Paths, i: int) -> bool:
    positions_of_object = paths.positions_of[paths.objects[i]]
    return i == positions_of_object[0]


def _is_list_of_layers(paths: Paths, i: int) -> bool:
    """Whether path `i` is a `ModuleList` that is not directly inside another `ModuleList`.

    An inner list is one layer, since some models write each layer as `[attention, feed_forward]`.
    """
    parent = paths.objects[paths.parents[i]]
    return isinstance(paths.objects[i], nn.ModuleList) and not isinstance(parent, nn.ModuleList)


def _has_parameters_under(paths: Paths, i: int) -> bool:
    return any(isinstance(paths.objects[j], Tensor) for j in paths.subtree(i) if j != i)
