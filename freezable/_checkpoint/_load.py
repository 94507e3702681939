"""`load_weights`: all of it, or nothing.

Most modules load by copying tensors, and theirs are copied only once everything has been checked.
A module with load hooks, extra state or loading code of its own can be judged only by running
that code, which may also rename its children's keys. It loads during the check, and is rolled
back if the check fails.
"""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._digest import digest
from .._errors import FreezableError, closest, listing
from .._internals import (
    has_custom_loading,
    has_extra_state,
    is_sharded,
    load_own_state,
    run_load_post_hooks,
)
from .._paths import Paths
from .._select import Selection, Selector, parse
from .._tree import Tree, own_buffers, own_parameters, present
from ._source import Source, Weights, read_weights, whole


@dataclass(frozen=True)
class LoadReport:
    """What `load_weights` did, by the model's names.

    >>> report = freezable.load_weights(model, {"head.bias": torch.ones(2)}, allow_missing="*")
    >>> report.loaded_keys, report.missing_keys[:1], report.unexpected_keys
    (['head.bias'], ['encoder.0.weight'], [])
    """

    #: What was copied.
    loaded_keys: list[str]
    #: What the source lacked, and has kept its value.
    missing_keys: list[str]
    #: What `allow_unexpected` dropped.
    unexpected_keys: list[str]


def load_weights(
    module: nn.Module,
    source: Source,
    *include: Selector,
    exclude: Selector = (),
    key: str | None = None,
    rename: Mapping[str, str] | None = None,
    allow_missing: Selector = (),
    allow_unexpected: Selector = (),
) -> LoadReport:
    """Copy weights into a model in place. It loads everything, or refuses and changes nothing.

    >>> saved = {"backbone." + k: v for k, v in model.encoder.state_dict().items()}
    >>> report = freezable.load_weights(model, saved, "encoder", rename={"backbone": "encoder"})
    >>> len(report.loaded_keys)
    7

    Parameters keep their identity, ties, freezes and flat links.

    Args:
        module: Any module.
        source: A module, a state dict, a training checkpoint with one inside, or the path of a
            `torch.save` file, a safetensors file or a sharded folder.
        include: What to copy; buffers go with their module. With none, everything.
        exclude: What not to copy. With this or `include`, the source's other keys are ignored.
        key: Which entry of a checkpoint holds the weights, dotted if it lies deeper.
        rename: From the source's path prefixes to the model's.
        allow_missing: What the source may lack. It keeps its values.
        allow_unexpected: Which keys of the source to drop, after renaming.
    """
    tree = Tree(module)
    paths = Paths.of_tree(tree, buffers=True)
    selection = Selection(paths, include, exclude)
    may_lack = Selection(paths, [allow_missing], strict=False)
    droppable = parse(allow_unexpected)
    weights = read_weights(source, paths, key, rename)

    with ExitStack() as rollback, torch.no_grad():
        plan = _Plan(paths, selection, weights, rollback)
        missing = plan.missing
        unexpected = plan.unexpected if selection.is_everything else []
        dropped = _dropped(plan.unexpected, weights, droppable)
        problems = _mismatches(
            [
                name
                for name, entry in missing.items()
                if entry not in may_lack and not _is_optional(name)
            ],
            [name for name in unexpected if name not in dropped],
            plan.unexpected,
        )
        problems += plan.problems
        if not problems and not plan.loaded and weights.values:
            problems.append(
                f"Nothing would be loaded: the source has {listing(weights.values, 4)}, and the "
                f"selection has {listing(missing, 4) or 'no weights'}. Check the selectors, or "
                "map the names with rename=."
            )
        if problems:
            raise FreezableError(
                "\n- ".join(["The weights do not fit; none were loaded.", *problems])
            )
        rollback.pop_all()
        for target, value in plan.copies:
            if nn.parameter.is_lazy(target):
                target.materialize(value.shape)
            _copy(target, value)
    for part in reversed(tree.modules):
        if part in plan.touched:
            run_load_post_hooks(part, list(missing), list(dropped))
    return LoadReport(plan.loaded, list(missing), list(dropped))


def _is_optional(name: str) -> bool:
    return name.rpartition(".")[2] == "num_batches_tracked"  # old checkpoints predate it


def _dropped(unexpected: list[str], weights: Weights, selectors: list[Any]) -> dict[str, None]:
    # A tensor of its own for each key, so that tied keys stay apart and predicates apply.
    values = (weights.values.get(name) for name in unexpected)
    keys = {
        n: v.detach() if isinstance(v, Tensor) else torch.empty(0)
        for n, v in zip(unexpected, values)
    }
    selection = Selection(Paths.of_names(keys), [selectors], strict=False)
    return {name: None for name, stand_in in keys.items() if stand_in in selection}


def _mismatches(missing: list[str], unexpected: list[str], unused: list[str]) -> list[str]:
    problems = []
    if missing:
        near = closest(missing[0], unused)
        hint = f" The source has {near[0]!r}: map such names with rename=." if near else ""
        problems.append(
            f"Missing from the source: {listing(missing, None)}.{hint} If they are new, name them "
            "in allow_missing=."
        )
    if unexpected:
        problems.append(
            f"Not in the model: {listing(unexpected, None)}. Map them with rename=, or drop them "
            "with allow_unexpected=."
        )
    return problems


class _Plan:
    """Goes through the model once, and finds what to copy and what is wrong."""

    def __init__(
        self, paths: Paths, selection: Selection, weights: Weights, rollback: ExitStack
    ) -> None:
        self._paths, self._selection, self._rollback = paths, selection, rollback
        self._metadata = weights.metadata
        #: For each tensor of the model that the source covers: the first key and its value.
        self._sources: dict[int, tuple[str, Tensor]] = {}
        self.copies: list[tuple[Tensor, Tensor]] = []
        self.touched: set[nn.Module] = set()
        self.loaded: list[str] = []
        self.missing: dict[str, object] = {}
        self.unexpected: list[str] = []
        self.problems: list[str] = []

        wanted = [entry in selection for entry in paths.objects]
        for i in range(len(wanted) - 1, 0, -1):
            wanted[paths.parents[i]] |= wanted[i]
        stack = [(0, _apart_from(paths, weights.values))]
        while stack:
            i, state = stack.pop()
            if wanted[i]:
                stack += reversed(self._visit(i, state))
        for name, entry in list(self.missing.items()):
            if id(entry) in self._sources:  # loaded under another of its names
                del self.missing[name]
                self.loaded.append(name)

    def _visit(self, i: int, state: dict[str, Any]) -> list[tuple[int, dict[str, Any]]]:
        """Deal with one module's own keys in `state`, and share the rest among its children."""
        paths = self._paths
        module, prefix = paths.objects[i], paths.names[i] and paths.names[i] + "."
        self.touched.add(module)
        children = {paths.names[c][len(prefix) :]: c for c in paths.children(i)}
        own = {
            prefix + name: paths.objects[children.pop(name)]
            for name in list(children)
            if isinstance(paths.objects[children[name]], Tensor)
        }
        # A lazy module's hook only sizes its parameters, which could not be rolled back.
        custom = has_custom_loading(module) and not any(map(nn.parameter.is_lazy, own.values()))
        if custom:
            self._run_custom(module, prefix, own, state)
        else:
            for name, target in own.items():
                value = state.pop(name, None)
                if target not in self._selection:
                    continue
                if value is None:
                    self.missing[name] = target
                elif (value := self._accept(name, target, value)) is not None:
                    self.copies.append((target, value))

        shares: dict[str, dict[str, Any]] = {name: {} for name in children}
        for name, value in state.items():
            child, dot, _ = name[len(prefix) :].partition(".")
            if dot and child in shares:
                shares[child][name] = value
            elif not custom:
                self.unexpected.append(name)
        return [(children[name], share) for name, share in shares.items()]

    def _accept(
        self, name: str, target: Tensor, value: Any, *, any_shape: bool = False
    ) -> Tensor | None:
        """The value as it can be copied into `target`; or None, with the problem noted."""
        if isinstance(value, int | float):
            value = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        value = whole(value)
        if problem := _unfit(target, value, any_shape):
            self.problems.append(f"{name!r} {problem}")
            return None
        first, earlier = self._sources.setdefault(id(target), (name, value))
        if (
            earlier is not value
            and not earlier.is_set_to(value)
            and digest(earlier) != digest(value)
        ):
            self.problems.append(
                f"{first!r} and {name!r} are tied in the model, but differ in the source. Untie "
                "them, or remove one from the source."
            )
        self.loaded.append(name)
        if value.layout != target.layout:
            value = value.to_dense()
        if not nn.parameter.is_lazy(target) and target.dim() == 0 and value.shape == (1,):
            value = value[0]
        return _sharded_like(target, value) if is_sharded(target) else value

    def _run_custom(
        self, module: nn.Module, prefix: str, own: dict[str, Tensor], state: dict[str, Any]
    ) -> None:
        restore = _snapshot(module)
        self._rollback.callback(restore, None)
        misshapen = []
        for name, target in own.items():
            if name in state and target in self._selection:
                # The module may resize its tensor or convert the value, so it judges the shape.
                value = self._accept(name, target, state[name], any_shape=True)
                state[name] = target.detach() if value is None else value
                if state[name].shape != target.shape:
                    misshapen.append(name)
            elif name in state:
                state[name] = target.detach()
        others = {name: state[name] for name in state.keys() - own.keys()}
        for name, value in others.items():
            if "." not in name[len(prefix) :]:  # extra state must not keep a mapped file open
                state[name] = copy.deepcopy(value)

        metadata = self._metadata.get(prefix[:-1], {})
        metadata = {k: v for k, v in metadata.items() if k != "assign_to_params_buffers"}
        given = set(state)
        with _writing_to(*own.values()):
            missing, unexpected, errors = load_own_state(module, state, prefix, metadata)
        restore(lambda entry: entry not in self._selection)

        for name in missing:
            if own.get(name, module) in self._selection:
                self.missing[name] = own.get(name, module)
        for name in state.keys() - given:  # made by a hook, or filled in by the module
            if name in own and own[name] in self._selection:
                if _is_optional(name):
                    self.missing[name] = own[name]
                else:
                    self.loaded.append(name)
        if module in self._selection:
            extra = [n for n in others if n in state and "." not in n[len(prefix) :]]
            self.loaded += [name for name in extra if name not in unexpected]
        self.unexpected += unexpected
        for name in misshapen:
            if any(name in error for error in errors):
                errors = [error for error in errors if name not in error]
                self.problems.append(f"{name!r} {_unfit(own[name], state[name], False)}")
        self.problems += errors


def _snapshot(module: nn.Module) -> Callable[[Callable[[object], bool] | None], None]:
    """Return a function that puts back the module's own state, or the part that a test picks."""
    registries = [own_parameters(module), own_buffers(module)]
    tensors = [
        (r, name, t, t.detach().clone()) for r in registries for name, t in present(r).items()
    ]
    extra = copy.deepcopy(module.get_extra_state()) if has_extra_state(module) else None
    attributes = dict(vars(module))

    def restore(test: Callable[[object], bool] | None) -> None:
        for registry, name, tensor, saved in tensors:
            if test is None or test(tensor):
                if registry.get(name) is not tensor:
                    registry[name] = tensor
                if tensor.shape != saved.shape:
                    tensor.data = saved
                else:
                    _copy(tensor, saved)
        if test is None:
            vars(module).update(attributes)
        if has_extra_state(module) and (test is None or test(module)):
            module.set_extra_state(extra)

    return restore


def _writing_to(*targets: Tensor) -> AbstractContextManager[object]:
    return torch.inference_mode() if any(t.is_inference() for t in targets) else nullcontext()


def _copy(target: Tensor, value: Tensor) -> None:
    with _writing_to(target), torch.no_grad():
        target.copy_(value)


def _apart_from(paths: Paths, values: dict[str, Any]) -> dict[str, Any]:
    """Copy the values that are the model's own tensors, since loading may overwrite them first."""
    own = {name: _storage(entry) for name, entry in zip(paths.names, paths.objects)}
    storages = set(own.values()) - {0}
    return {
        name: value.clone()
        if (at := _storage(value)) in storages and at != own.get(name)
        else value
        for name, value in values.items()
    }


def _storage(tensor: Any) -> int:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return tensor.untyped_storage().data_ptr() if plain else 0


def _sharded_like(target: Any, value: Tensor) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value.detach(), target.device_mesh, target.placements)


def _unfit(target: Tensor, value: object, any_shape: bool) -> str | None:
    """Why `value` cannot be copied into `target`."""
    if not isinstance(value, Tensor):
        return f"is a {type(value).__name__} in the source. Make it a tensor."
    if nn.parameter.is_lazy(value) or value.is_meta:
        return "has no data in the source, being lazy or on the meta device. Initialise the source."
    if target.is_meta:
        return "is on the meta device in the model. Call model.to_empty(device=...) first."
    any_shape = any_shape or nn.parameter.is_lazy(target)
    if not any_shape and value.shape not in (target.shape, target.shape or (1,)):
        return (
            f"has shape {tuple(value.shape)} in the source and {tuple(target.shape)} in the "
            "model. Skip it with exclude=."
        )
    if value.dtype != target.dtype and not _converts(value, target.dtype):
        return (
            f"is {value.dtype} in the source, and its values do not fit the model's "
            f"{target.dtype}. Convert it yourself, or skip it with exclude=."
        )
    return None


def _converts(value: Tensor, dtype: torch.dtype) -> bool:
    """Rounding between floats is fine. Overflow, truncation and quantised codes are not."""
    if value.is_quantized or (value.is_complex() and not dtype.is_complex):
        return False
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.equal(value.to(dtype).to(value.dtype), value)
    if not (value.is_floating_point() or value.is_complex()):
        return value.dtype not in (torch.int8, torch.uint8)
    if torch.finfo(dtype).max >= torch.finfo(value.dtype).max:
        return True
    return not (value.to(dtype).isinf() & value.isfinite()).any()
