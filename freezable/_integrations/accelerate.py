"""Accelerate: offloaded weights, and the engine that it was launched with.

An offloaded layer has only placeholders for its weights. A hook, which the layer keeps in
`_hf_hook`, loads the real weights from the host or from disk for each forward pass.
"""

from collections.abc import Container, Iterable

from torch import Tensor, nn

from .._checkpoints.source import check_not_offloaded
from .._errors import FreezableError, listing
from .._torch.paths import Paths
from .._torch.tensors import offloaded_in


def accelerator_shards_model() -> bool:
    """Whether the `Accelerator` that a trainer has made spreads the model over several ranks."""
    from accelerate.state import AcceleratorState  # type: ignore[import-untyped]

    return AcceleratorState().distributed_type in ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA")


@offloaded_in.register
def _offloaded_in(modules: Iterable[nn.Module]) -> list[Tensor]:
    """The parameters and buffers that the hooks of these modules offload."""
    offloaded: list[Tensor] = []
    for module in modules:
        # This is None, or a single hook, or a `SequentialHook` that lists several in `hooks`.
        attached = vars(module).get("_hf_hook")
        for hook in getattr(attached, "hooks", [attached]):
            if getattr(hook, "offload", False):
                covers_children = hook.place_submodules
                offloaded += module.parameters(recurse=covers_children)
                if hook.offload_buffers:
                    offloaded += module.buffers(recurse=covers_children)
    return offloaded


@check_not_offloaded.register
def _refuse_offloaded(paths: Paths, selection: Container[object] | None = None) -> None:
    """Raise if a tensor is offloaded, since it then holds a placeholder and not its values.

    `paths` lists a model's modules and tensors. This checks the listed tensors that are in
    `selection`, or all the listed tensors if there is no `selection`.
    """
    modules = (entry for entry in paths.objects if isinstance(entry, nn.Module))
    # A hook may also offload a tensor that `paths` does not list, such as a non-persistent buffer.
    listed = paths.positions_of.keys()
    offloaded = [tensor for tensor in offloaded_in(modules) if tensor in listed]
    if selection is not None:
        offloaded = [tensor for tensor in offloaded if tensor in selection]
    if offloaded:
        names = listing(map(paths.name_of, offloaded))
        raise FreezableError(
            f"{names} are offloaded by Accelerate, which keeps their "
            "values elsewhere. Make this call before offloading, or after "
            "accelerate.hooks.remove_hook_from_module(model, recurse=True)."
        )
