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

    If it picks one module, the layers are that module's children. If it picks several, they are
    the layers themselves, but a `ModuleList` among them stands for its children. Modules with no
    parameters do not count. `caller` names the public function in the error.
    """
    picked = _outermost(paths, Selection(paths, [layers]))
    candidates: list[int] = []
    for i in picked:
        if len(picked) == 1 or _is_list_of_layers(paths, i):
            candidates += [child for child in paths.children(i) if _is_first_name(paths, child)]
        else:
            candidates.append(i)
    found = [i for i in candidates if _has_parameters(paths, i)]
    if not found:
        names = listing(paths.names[i] for i in picked) or "nothing"
        raise FreezableError(
            f"{caller} finds no layers with parameters in {names}. Name the module that lists "
            "them, as in 'blocks', or the layers themselves, as in ['layer1', 'layer2']."
        )
    return found


def _outermost(paths: Paths, selection: Selection) -> list[int]:
    """The selected paths that lie under no other, each object under its first name."""
    picked: list[int] = []
    for i, entry in enumerate(paths.objects):
        # The paths under a module follow it directly, up to its position in `ends`.
        is_inside = picked and i < paths.ends[picked[-1]]
        if not is_inside and entry in selection and _is_first_name(paths, i):
            picked.append(i)
    return picked


def _is_first_name(paths: Paths, i: int) -> bool:
    return paths.by_object[paths.objects[i]][0] == i


def _is_list_of_layers(paths: Paths, i: int) -> bool:
    """Whether this is a `ModuleList` whose parent is not one.

    A list inside a list is one layer: some models write each as `[attention, feed_forward]`.
    """
    parent = paths.objects[paths.parents[i]]
    return isinstance(paths.objects[i], nn.ModuleList) and not isinstance(parent, nn.ModuleList)


def _has_parameters(paths: Paths, i: int) -> bool:
    return any(isinstance(entry, Tensor) for entry in paths.objects[i + 1 : paths.ends[i]])
