"""transformers saves a model in its original layout, which may differ from that of its modules.

For example, a file has one weight for each expert, where the module has one tensor for them all.
`from_pretrained` renames, fuses and splits tensors as it loads. We apply the same rules, so that
such files load, and can be compared with the model.
"""

import copy
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any, NamedTuple

from torch import Tensor

from ..._checkpoints.base_files import converted_tensors, name_before_adapters
from ..._checkpoints.names import both_load_as
from ..._checkpoints.source import in_todays_layout, state_of
from ..._checkpoints.values import is_misshapen
from ..._errors import FreezableError
from ..._torch.paths import Paths, join
from .files import pretrained_parts


def _converted(
    model: Any, own: dict[str, Any], saved: Mapping[str, Any]
) -> Iterator[tuple[str, Any]]:
    """`saved` as `from_pretrained` would rename, fuse and split it for the state dict `own`.

    Each fused tensor is made only when it is asked for.
    """
    pieces = [key for key in saved if key.endswith("._weight_qdata") and key not in own]
    if pieces:
        raise FreezableError(
            f"The source has torchao's weights in pieces, such as {pieces[0]!r}, which only "
            "from_pretrained puts together. Pass the model that it returns."
        )
    if "transformers.core_model_loading" not in sys.modules:  # new in version 5
        yield from saved.items()
        return
    loading = import_module("transformers.core_model_loading")
    rules = _conversion_rules(model, loading)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}

    # For each name in the model: the key that is renamed to it, or the converter that makes it.
    origins: dict[str, str] = {}
    groups: dict[str, Any] = {}
    prefix = model.base_model_prefix
    for key in sorted(saved, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, own)
        if name not in own or not isinstance(saved[key], Tensor):
            name, pattern = key, None  # pass it on as it is
        if pattern is None:  # no converter wants it, so at most its name changes
            if origins.setdefault(name, key) != key:
                raise both_load_as(origins[name], key, name)
            yield name, saved[key]
        else:
            if name not in groups:  # a converter collects its tensors, so each name needs its own
                groups[name] = copy.deepcopy(by_pattern[pattern])
            groups[name].add_tensor(name, key, pattern, saved[key])
    for name, group in groups.items():
        yield from _run_converter(group, name, model)


def _conversion_rules(model: Any, loading: Any) -> list[Any]:
    """The renamings and converters for a model. `loading` is `transformers.core_model_loading`."""
    standard = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    # A model saves with the conversions that loaded it, which may include a user's `key_mapping`.
    used = getattr(model, "_weight_conversions", None) or []
    renamings = [rule for rule in used if isinstance(rule, loading.WeightRenaming)]
    known = set(map(repr, standard))
    extra = [rule for rule in renamings if repr(rule) not in known]
    return [*extra, *standard]


def _run_converter(converter: Any, name: str, model: Any) -> Iterator[tuple[str, Any]]:
    """Fuse or split the tensors that a converter has collected for the model's key `name`.

    To save memory, this keeps no reference to a tensor that it has yielded.
    """
    try:
        made = converter.convert(name, model=model, config=model.config)
    except Exception as error:  # its operations take the shapes for granted
        raise FreezableError(
            f"transformers cannot make {name!r} from the source's tensors ({error}). Check "
            "that the checkpoint is whole, and was saved with the same configuration."
        ) from error
    for target in list(made):
        tensor = made.pop(target)
        if isinstance(tensor, list):
            tensor = tensor[0]
        yield target, tensor
        del tensor  # before the next one is made


@converted_tensors.register
def _converted_tensors(values: Mapping[str, Any], paths: Paths) -> Iterator[tuple[str, Any]]:
    """The tensors that conversion makes or renames, one at a time, under the model's names.

    `values` is the saved state dict, and `paths` has the parts of the model.
    """
    for path, model in pretrained_parts(paths):
        # The saved keys lack the parts, such as `.base_layer`, that peft adds to the model's.
        own = {name_before_adapters(key): value for key, value in state_of(model).values.items()}
        for name, value in _converted(model, own, values):
            if values.get(name) is not value:
                yield join(path, name), value
            del value  # before the next one is made


@in_todays_layout.register
def _in_todays_layout(values: dict[str, Any], paths: Paths) -> dict[str, Any]:
    """The saved `values`, converted for each pretrained part that they then match better."""
    for path, model in pretrained_parts(paths):
        prefix = f"{path}." if path else ""
        saved = {
            key.removeprefix(prefix): value
            for key, value in values.items()
            if key.startswith(prefix)
        }
        own = state_of(model).values
        # Names alone do not tell: Qwen3-VL-MoE's experts keep theirs, but are saved transposed.
        before = _count_matches(saved, own)
        if before.by_name_and_shape == len(saved):
            continue
        converted = dict(_converted(model, own, saved))
        if _count_matches(converted, own) > before:
            values = {key: value for key, value in values.items() if not key.startswith(prefix)}
            values.update({prefix + name: value for name, value in converted.items()})
    return values


class _Matches(NamedTuple):
    """How many saved values have a counterpart in the model. Greater is better."""

    by_name: int
    by_name_and_shape: int


def _count_matches(saved: Mapping[str, Any], own: Mapping[str, Any]) -> _Matches:
    names = saved.keys() & own.keys()
    of_tensors = [name for name in names if isinstance(own[name], Tensor)]
    misshapen = [name for name in of_tensors if is_misshapen(own[name], saved[name])]
    return _Matches(len(names), len(names) - len(misshapen))
