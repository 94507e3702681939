"""The files of transformers, which leave out some tables and may have other names and layouts."""

import copy
import functools
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..._checkpoints.base_files import converted_tensors, name_before_adapters, pretrained_files
from ..._checkpoints.files import how_to_find, usual_file
from ..._checkpoints.names import both_load_as
from ..._checkpoints.source import in_todays_layout, never_saved, state_of
from ..._checkpoints.values import is_misshapen
from ..._errors import FreezableError
from ..._memory.precision.casts import has_upcasts
from ..._memory.precision.upcast import methods_while_upcast
from ..._torch.overrides import Override
from ..._torch.paths import Paths, join
from ..._torch.questions import is_a
from ..._torch.tensors import is_wrapper

#: The names of the weights, in the order in which `from_pretrained` looks for them.
SAFE_FILE, SAFE_INDEX, TORCH_FILE, _TORCH_INDEX = _NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
#: The index beside compact changes. Its one shard does not exist, so `from_pretrained` raises and
#: quotes this name. `Trainer` looks for a single file before an index, and so it finds the changes.
_NO_SHARD = "only changes are saved here, so use freezable.load_weights.safetensors"
STOPPING_INDEX = json.dumps({"metadata": {}, "weight_map": {"changes": _NO_SHARD}}).encode()


@usual_file.answer
def _usual_file(folder: Path) -> Path | None:
    files = [folder / name for name in _NAMES if (folder / name).is_file()]
    return next(
        (f for f in files if f.name != SAFE_INDEX or f.read_bytes() != STOPPING_INDEX), None
    )


@how_to_find.answer
def _how_to_download(path: Path) -> str | None:
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name := path.as_posix()):
        return None
    return (
        "Check the path. If it is the id of a model on the Hugging Face Hub, pass the folder that "
        f"huggingface_hub.snapshot_download({name!r}) returns."
    )


def _pretrained_parts(paths: Paths) -> Iterator[tuple[str, Any]]:
    """The outermost models of transformers, with their paths."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    end = 0
    for i, entry in enumerate(paths.objects) if base else ():
        if i >= end and base in type(entry).__mro__:
            end = paths.ends[i]
            yield paths.names[i], entry


@pretrained_files.answer
def _pretrained_files(paths: Paths) -> list[Path]:
    found = []
    for _, model in _pretrained_parts(paths):
        name = getattr(model, "name_or_path", None)
        if name and Path(name).exists():
            found.append(Path(name).absolute())
        elif name:
            found += _downloads_of(name, getattr(model.config, "_commit_hash", None))
    return list(dict.fromkeys(found))


def _downloads_of(repository: str, commit: str | None) -> list[Path]:
    """The snapshots of a model in the Hub's local cache, with the likeliest one first.

    transformers 5.27 does not record the commit that it has loaded, so each may be the one.
    """
    cache = Path(import_module("huggingface_hub.constants").HF_HUB_CACHE)
    folder = cache / f"models--{repository.replace('/', '--')}"
    main = folder / "refs" / "main"
    if commit is None and main.is_file():
        commit = main.read_text()
    return sorted(folder.glob("snapshots/*"), key=lambda path: (path.name != commit, path))


@never_saved.answer
def _tables(paths: Paths) -> dict[str, Callable[[], object]] | None:
    return {
        join(path, name): functools.partial(_rebuilt, model, paths, join(path, name))
        for path, model in _pretrained_parts(paths)
        for name in getattr(model, "_keys_to_ignore_on_save", None) or ()
        if join(path, name) in paths.by_name
    } or None


def _rebuilt(model: Any, paths: Paths, name: str) -> object:
    """What `from_pretrained` would fill such a table with."""
    i = paths.by_name[name]
    if is_wrapper(paths.objects[i]):
        return None
    owner = copy.deepcopy(paths.objects[paths.parents[i]]).cpu()
    getattr(owner, key := name.rpartition(".")[2]).detach().zero_()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        model._init_weights(owner)
    return getattr(owner, key).detach()  # transformers 4 assigns a new tensor


def _converted(
    model: Any, own: dict[str, Any], saved: Mapping[str, Any]
) -> Iterator[tuple[str, Any]]:
    """`saved` as `from_pretrained` would rename, fuse and split it to fit the state dict `own`.

    Each fused tensor is made only when it is asked for.
    """
    if pieces := [key for key in saved if key.endswith("._weight_qdata") and key not in own]:
        raise FreezableError(
            f"The source has torchao's weights in pieces, such as {pieces[0]!r}, which only "
            "from_pretrained puts together. Pass the model that it returns."
        )
    if "transformers.core_model_loading" not in sys.modules:  # new in version 5
        yield from saved.items()
        return
    loading = import_module("transformers.core_model_loading")
    tables = import_module("transformers.conversion_mapping")

    # A model saves with the conversions that loaded it, which may include a user's `key_mapping`.
    rules = tables.get_model_conversion_mapping(model)
    known = set(map(repr, rules))
    used = getattr(model, "_weight_conversions", None) or []
    rules = [
        r for r in used if isinstance(r, loading.WeightRenaming) and repr(r) not in known
    ] + rules
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}

    origins: dict[str, str] = {}
    groups: dict[str, Any] = {}
    prefix = model.base_model_prefix
    for key in sorted(saved, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, own)
        if name not in own or not isinstance(saved[key], Tensor):
            name, pattern = key, None
        if pattern is None:
            if origins.setdefault(name, key) != key:
                raise both_load_as(origins[name], key, name)
            yield name, saved[key]
        else:
            if name not in groups:
                groups[name] = copy.deepcopy(by_pattern[pattern])
            groups[name].add_tensor(name, key, pattern, saved[key])
    for name, group in groups.items():
        try:
            made = group.convert(name, model=model, config=model.config)
        except Exception as error:  # its operations take the shapes for granted
            raise FreezableError(
                f"transformers cannot make {name!r} from the source's tensors ({error}). Check "
                "that the checkpoint is whole, and was saved with the same configuration."
            ) from error
        for target in list(made):
            tensor = made.pop(target)
            yield target, tensor[0] if isinstance(tensor, list) else tensor
            del tensor  # before the next one is made


@converted_tensors.answer
def _converted_tensors(values: Mapping[str, Any], paths: Paths) -> Iterator[tuple[str, Any]]:
    for path, model in _pretrained_parts(paths):
        own = {name_before_adapters(key): value for key, value in state_of(model).values.items()}
        for name, value in _converted(model, own, values):
            if values.get(name) is not value:
                yield join(path, name), value
            del value


@in_todays_layout.answer
def _in_todays_layout(values: dict[str, Any], paths: Paths) -> dict[str, Any]:
    """transformers saves in each model's original layout, which its modules may have left."""
    for path, model in _pretrained_parts(paths):
        prefix = path and path + "."
        saved = {key[len(prefix) :]: v for key, v in values.items() if key.startswith(prefix)}
        own = state_of(model).values
        # Names alone do not tell: Qwen3-VL-MoE's experts keep theirs, but are saved transposed.
        before = _matches(saved, own)
        if before == (len(saved), len(saved)):
            continue
        new = dict(_converted(model, own, saved))
        if _matches(new, own) > before:
            values = {key: v for key, v in values.items() if not key.startswith(prefix)}
            values.update({prefix + name: v for name, v in new.items()})
    return values


def _matches(saved: Mapping[str, Any], own: Mapping[str, Any]) -> tuple[int, int]:
    """How many saved values have a name of the model's, and how many have its shape as well."""
    names = saved.keys() & own.keys()
    misshapen = [n for n in names if isinstance(own[n], Tensor) and is_misshapen(own[n], saved[n])]
    return len(names), len(names) - len(misshapen)


@methods_while_upcast.answer
def _saving(module: nn.Module) -> dict[str, Callable[..., Any]] | None:
    return {"save_pretrained": _save_as_float32} if is_a(module, "PreTrainedModel") else None


def _save_as_float32(model: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Have the saved config say float32, or else `from_pretrained` would round what has trained.

    `save_pretrained` writes the dtype of the first parameter there, and leaves that of each tower.
    """
    if not has_upcasts(model):
        return original(*args, **kwargs)
    parts = (getattr(model.config, name, None) for name in model.config.sub_configs)
    before = [(config, config.dtype) for config in (model.config, *filter(None, parts))]
    reordering = Override(model, "parameters", _float32_first)
    try:
        reordering.install(model)
        for config, _ in before:
            config.dtype = torch.float32
        return original(*args, **kwargs)
    finally:
        reordering.remove(model)
        for config, dtype in before:
            config.dtype = dtype


def _float32_first(model: Any, original: Any, /, *args: Any, **kwargs: Any) -> Iterator[Tensor]:
    return iter(sorted(original(*args, **kwargs), key=lambda param: param.dtype != torch.float32))
