"""Finding the files in which transformers keeps a model, and the tensors that those leave out.

A user names a folder, or has only called `from_pretrained`. The weights are then in one of four
files, in that folder or in the Hub's local cache. Some models never save their fixed tables, such
as sinusoidal position embeddings, and compute them again when they load.
"""

import copy
import functools
import json
import re
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from ..._checkpoints.base_files import pretrained_files
from ..._checkpoints.files import advice_for_missing_path, library_weights_file
from ..._checkpoints.source import builders_of_unsaved_tensors
from ..._torch.paths import Paths, join
from ..._torch.tensors import is_wrapper_subclass

SAFETENSORS_FILE = "model.safetensors"
SAFETENSORS_INDEX = "model.safetensors.index.json"
TORCH_FILE = "pytorch_model.bin"
_TORCH_INDEX = "pytorch_model.bin.index.json"
#: The order in which `from_pretrained` looks for the weights.
_SEARCH_ORDER = (SAFETENSORS_FILE, SAFETENSORS_INDEX, TORCH_FILE, _TORCH_INDEX)

#: Under `omit=`, a checkpoint has only the changed weights, and `UNLOADABLE_INDEX` is written
#: beside them. The index names `_NO_SHARD`, a shard that does not exist, so `from_pretrained`
#: raises and quotes that name. `Trainer` prefers a single file to an index, and finds the changes.
_NO_SHARD = "only changes are saved here, so use freezable.load_weights.safetensors"
UNLOADABLE_INDEX = json.dumps({"metadata": {}, "weight_map": {"changes": _NO_SHARD}}).encode()


@library_weights_file.register
def _weights_file_in(folder: Path) -> Path | None:
    """The folder's weights file or index of shards, under a name that transformers uses.

    An `UNLOADABLE_INDEX` is skipped, since it names no real shard and only stops `from_pretrained`.
    """
    for name in _SEARCH_ORDER:
        file = folder / name
        if not file.is_file():
            continue
        is_unloadable = name == SAFETENSORS_INDEX and file.read_bytes() == UNLOADABLE_INDEX
        if not is_unloadable:
            return file
    return None


@advice_for_missing_path.register
def _how_to_download(path: Path) -> str | None:
    """Advice for a missing path that could be an id on the Hub, as "owner/model" or "gpt2" can."""
    name = path.as_posix()
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        return None
    return (
        "Check the path. If it is the id of a model on the Hugging Face Hub, pass the folder that "
        f"huggingface_hub.snapshot_download({name!r}) returns."
    )


def outermost_pretrained_models(paths: Paths) -> Iterator[tuple[str, Any]]:
    """The path and the module of each `PreTrainedModel` that does not lie inside another."""
    model_class = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if model_class is None:  # transformers has not been imported, so there are none
        return
    # `paths.objects` lists modules and tensors depth first. So all that lies inside a model comes
    # straight after the model, and ends just before the position `subtree_ends[index]`.
    skip_until = 0
    for index, entry in enumerate(paths.objects):
        if index >= skip_until and isinstance(entry, model_class):
            skip_until = paths.subtree_ends[index]
            yield paths.names[index], entry


@pretrained_files.register
def _pretrained_files(paths: Paths) -> list[Path]:
    """The files or folders that `from_pretrained` may have read, for each model in `paths`.

    Weights that a checkpoint has omitted can be read again from these files.
    """
    found = []
    for _, model in outermost_pretrained_models(paths):
        name = getattr(model, "name_or_path", None)  # a local path, or a repository on the Hub
        if name and Path(name).exists():
            found.append(Path(name).absolute())
        elif name:
            found += _downloads_of(name, getattr(model.config, "_commit_hash", None))
    return list(dict.fromkeys(found))


def _downloads_of(repository: str, commit: str | None) -> list[Path]:
    """The folders of a repository in the Hub's local cache, one for each downloaded commit.

    The folder of `commit` comes first, or that of the branch "main" if `commit` is None. The others
    are listed too, because transformers 5.27 does not record which commit it has loaded.
    """
    cache = Path(import_module("huggingface_hub.constants").HF_HUB_CACHE)
    folder = cache / f"models--{repository.replace('/', '--')}"
    main = folder / "refs" / "main"
    if commit is None and main.is_file():
        commit = main.read_text()
    # Each folder is named after its commit, and False sorts before True.
    return sorted(folder.glob("snapshots/*"), key=lambda path: (path.name != commit, path))


@builders_of_unsaved_tensors.register
def _unsaved_tables(paths: Paths) -> dict[str, Callable[[], object]] | None:
    """Map the name of each tensor that `save_pretrained` leaves out to a function that computes it.

    A load does not report these tensors as missing, and `changed_state_dict` compares them with the
    computed values.

    Returns None if there is no such tensor, so that the extension point asks other integrations.
    """
    tables: dict[str, Callable[[], object]] = {}
    for path, model in outermost_pretrained_models(paths):
        for key in getattr(model, "_keys_to_ignore_on_save", None) or ():
            name = join(path, key)
            if name in paths.by_name:
                tables[name] = functools.partial(_rebuild_table, model, paths, name)
    return tables or None


def _rebuild_table(model: Any, paths: Paths, name: str) -> object:
    """What `from_pretrained` would fill the unsaved tensor `name` with. The model is not changed.

    We let the model initialise a copy of the module that owns the tensor, and take the tensor from
    that copy. A tensor that keeps its data in other tensors, as a quantised one does, is not
    rebuilt. The result is then None, so `changed_state_dict` counts the tensor as changed.
    """
    index = paths.by_name[name]
    if is_wrapper_subclass(paths.objects[index]):
        return None
    owner = copy.deepcopy(paths.objects[paths.parents[index]]).cpu()
    attribute = name.rpartition(".")[2]
    # If `_init_weights` leaves any values alone, they must not pass for the original values.
    getattr(owner, attribute).detach().zero_()
    # `_init_weights` may draw random numbers, which must not advance the user's generator. The copy
    # is on the CPU, so only the CPU's generator has to be restored.
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        model._init_weights(owner)
    # Look the tensor up again, since in transformers 4 `_init_weights` replaces it with a new one.
    return getattr(owner, attribute).detach()
