"""Accelerate: offloaded weights, and the engine that it was launched with."""

from collections.abc import Container, Iterable

from torch import Tensor, nn

from .._checkpoints.source import check_not_offloaded
from .._errors import FreezableError, listing
from .._torch.paths import Paths
from .._torch.tensors import offloaded_in


def sharding_engine() -> bool:
    """Whether the `Accelerator` that a trainer has made spreads the model over several ranks."""
    from accelerate.state import AcceleratorState  # type: ignore[import-untyped]

    return AcceleratorState().distributed_type in ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA")


@offloaded_in.answer
def _offloaded_in(modules: Iterable[nn.Module]) -> list[Tensor]:
    offloaded: list[Tensor] = []
    for module in modules:
        outer = vars(module).get("_hf_hook")
        for hook in getattr(outer, "hooks", [outer]):  # a `SequentialHook` has several
            if getattr(hook, "offload", False):
                offloaded += module.parameters(hook.place_submodules)
                if hook.offload_buffers:
                    offloaded += module.buffers(hook.place_submodules)
    return offloaded


@check_not_offloaded.answer
def _refuse_offloaded(paths: Paths, selection: Container[object] | None = None) -> None:
    """Refuse tensors that Accelerate overwrites from its own copy at each forward pass."""
    away = offloaded_in(entry for entry in paths.objects if isinstance(entry, nn.Module))
    away = [t for t in away if t in paths.by_object and (selection is None or t in selection)]
    if away:
        raise FreezableError(
            f"{listing(map(paths.name_of, away))} are offloaded by Accelerate, which keeps their "
            "values elsewhere. Make this call before offloading, or after "
            "accelerate.hooks.remove_hook_from_module(model, recurse=True)."
        )
