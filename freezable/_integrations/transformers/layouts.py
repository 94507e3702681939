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

from ..._checkpoints.base_files import converted_tensors, key_without_adapter_wrappers
from ..._checkpoints.names import name_clash_error
from ..._checkpoints.source import in_todays_layout, state_without_wrappers
from ..._checkpoints.values import is_misshapen
from ..._errors import FreezableError
from ..._torch.paths import Paths, join
from .files import outermost_pretrained_models


class _Route(NamedTuple):
    """How `from_pretrained` would take one saved value into the model."""

    saved_key: str
    model_key: str
    #: The rule that fuses or splits the value, or None if at most its name changes.
    converter: Any = None
    #: The converter's pattern that `saved_key` matches.
    pattern: str | None = None


def _apply_loading_rules(
    model: Any, model_state: dict[str, Any], saved: Mapping[str, Any]
) -> Iterator[tuple[str, Any]]:
    """The items of `saved`, as `from_pretrained` would rename, fuse and split them for the model.

    Each fused tensor is made only when it is asked for.
    """
    _refuse_torchao_pieces(saved, model_state)
    if "transformers.core_model_loading" not in sys.modules:  # the rules are new in version 5
        yield from saved.items()
        return

    saved_key_of: dict[str, str] = {}
    converter_of: dict[str, Any] = {}
    for saved_key, model_key, converter, pattern in _routes(model, model_state, saved):
        if converter is None:
            if model_key in saved_key_of:
                raise name_clash_error(saved_key_of[model_key], saved_key, model_key)
            saved_key_of[model_key] = saved_key
            yield model_key, saved[saved_key]
        else:
            if model_key not in converter_of:
                # A converter collects its tensors, so each of the model's keys needs its own copy.
                converter_of[model_key] = copy.deepcopy(converter)
            converter_of[model_key].add_tensor(model_key, saved_key, pattern, saved[saved_key])
    for model_key, converter in converter_of.items():
        yield from _run_converter(converter, model_key, model)


def _refuse_torchao_pieces(saved: Mapping[str, Any], model_state: dict[str, Any]) -> None:
    """Raise if torchao has split a quantised weight into pieces, which we cannot put together.

    safetensors stores only plain tensors, so torchao saves "0.weight" as "0._weight_qdata" and
    other pieces. If the model itself has such a key, the value loads as it is, and is allowed.
    """
    pieces = [key for key in saved if key.endswith("._weight_qdata") and key not in model_state]
    if pieces:
        raise FreezableError(
            f"The source has torchao's weights in pieces, such as {pieces[0]!r}, which only "
            "from_pretrained puts together. Pass the model that it returns."
        )


def _routes(model: Any, model_state: dict[str, Any], saved: Mapping[str, Any]) -> Iterator[_Route]:
    """The route of each saved value. A value that fits no tensor of the model keeps its key."""
    loading = import_module("transformers.core_model_loading")
    rules = _conversion_rules(model, loading)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}

    # A converter fuses tensors in the order in which it gets them. This sort puts "experts.2"
    # before "experts.10".
    for saved_key in sorted(saved, key=loading.dot_natural_key):
        # `pattern` is the converter's pattern that matches the key, or None if no converter does.
        model_key, pattern = loading.rename_source_key(
            saved_key, renamings, converters, model.base_model_prefix, model_state
        )
        if model_key not in model_state or not isinstance(saved[saved_key], Tensor):
            yield _Route(saved_key, model_key=saved_key)
        elif pattern is None:
            yield _Route(saved_key, model_key)
        else:
            yield _Route(saved_key, model_key, by_pattern[pattern], pattern)


def _conversion_rules(model: Any, loading: Any) -> list[Any]:
    """The renamings and converters for a model. `loading` is `transformers.core_model_loading`."""
    standard = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    # The user may have given `from_pretrained` more renamings, as `key_mapping=`. The model keeps
    # the rules that loaded it, and `save_pretrained` reverses them, so its files need those too.
    used = getattr(model, "_weight_conversions", None) or []
    renamings = [rule for rule in used if isinstance(rule, loading.WeightRenaming)]
    known = set(map(repr, standard))
    extra = [rule for rule in renamings if repr(rule) not in known]
    return [*extra, *standard]  # `from_pretrained` also puts the user's renamings first


def _run_converter(converter: Any, name: str, model: Any) -> Iterator[tuple[str, Any]]:
    """Fuse or split the tensors that a converter has collected for the model's key `name`.

    To save memory, this lets go of each tensor when the caller asks for the next one.
    """
    try:
        made = converter.convert(name, model=model, config=model.config)
    except Exception as error:  # tensors of the wrong shape may make it fail in any way
        raise FreezableError(
            f"transformers cannot make {name!r} from the source's tensors ({error}). Check "
            "that the checkpoint is whole, and was saved with the same configuration."
        ) from error
    for target in list(made):
        tensor = made.pop(target)
        if isinstance(tensor, list):  # `from_pretrained` takes the first item of a list too
            tensor = tensor[0]
        yield target, tensor
        del tensor


@converted_tensors.register
def _renamed_or_fused_tensors(values: Mapping[str, Any], paths: Paths) -> Iterator[tuple[str, Any]]:
    """Yield the tensors that `from_pretrained` would make by renaming, fusing or splitting.

    `candidates_in` searches a base checkpoint for the model's tensors. It looks at the file's own
    tensors first, and then at these. So we skip a tensor that keeps its key and its value.

    `values` is the file's content, and `paths` lists the modules of the user's model. Suppose that
    the model has a pretrained `encoder` and a pretrained `decoder`. We do not know which of them
    the file belongs to, so we convert the file for each in turn. The resulting names begin with
    "encoder." or "decoder.", although the keys in the file do not.
    """
    for path, model in outermost_pretrained_models(paths):
        model_state = _state_without_adapter_names(model)
        for name, value in _apply_loading_rules(model, model_state, values):
            is_as_saved = values.get(name) is value
            if not is_as_saved:
                yield join(path, name), value
            del value  # to free this tensor before the next one is made


def _state_without_adapter_names(model: Any) -> dict[str, Any]:
    """The model's state dict under keys as a pretrained file has them, without `.base_layer`."""
    state = state_without_wrappers(model).values
    return {key_without_adapter_wrappers(key): value for key, value in state.items()}


@in_todays_layout.register
def _in_todays_layout(values: dict[str, Any], paths: Paths) -> dict[str, Any]:
    """The saved `values`, renamed, fused and split as `from_pretrained` would do it.

    `read_weights` calls this on a checkpoint of the user's whole model, which may contain several
    pretrained models. For a pretrained `encoder`, we take the values whose keys begin with
    "encoder.", and convert them if they then fit the encoder better.
    """
    for path, model in outermost_pretrained_models(paths):
        prefix = f"{path}." if path else ""
        saved = {
            key.removeprefix(prefix): value
            for key, value in values.items()
            if key.startswith(prefix)
        }
        converted = _converted_if_better(model, saved)
        if converted is not None:
            values = {key: value for key, value in values.items() if not key.startswith(prefix)}
            values.update({prefix + name: value for name, value in converted.items()})
    return values


def _converted_if_better(model: Any, saved: dict[str, Any]) -> dict[str, Any] | None:
    """`saved` as `from_pretrained` would convert it, or None if that fits the model no better."""
    model_state = state_without_wrappers(model).values
    matches_as_saved = _count_matches(saved, model_state)
    # Matching names are not enough: Qwen3-VL-MoE's experts may be saved transposed, under the same
    # names as in the model.
    fits_already = matches_as_saved.by_name_and_shape == len(saved)
    if fits_already:
        return None
    converted = dict(_apply_loading_rules(model, model_state, saved))
    if _count_matches(converted, model_state) > matches_as_saved:
        return converted
    return None


class _Matches(NamedTuple):
    """How many saved values have a counterpart in the model. It compares as a tuple does."""

    by_name: int
    by_name_and_shape: int


def _count_matches(saved: Mapping[str, Any], model_state: Mapping[str, Any]) -> _Matches:
    names = saved.keys() & model_state.keys()
    of_tensors = [name for name in names if isinstance(model_state[name], Tensor)]
    misshapen = [name for name in of_tensors if is_misshapen(model_state[name], saved[name])]
    return _Matches(len(names), len(names) - len(misshapen))
