"""DDP's reducer, which averages the gradients of a fixed list of parameters.

torch has no public way to change that list. So this file builds a new reducer from the private
parts that DDP's own `__init__` uses, and `obstacle` says beforehand whether that can work.

A *wrapper* is a `DistributedDataParallel`.
"""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

#: What the functions here need of a wrapper, and of its reducer.
_IN_WRAPPER = (
    "_build_debug_param_to_name_mapping",
    "_build_params_for_reducer",
    "_comm_hooks",
    "_ddp_init_helper",
    "_get_ddp_logging_data",
    "_register_builtin_comm_hook",
    "_set_static_graph",
    "_use_python_reducer",
    "reducer",
)
_IN_REDUCER = ("_check_reducer_finalized", "_remove_autograd_hooks")


def obstacle(wrapper: Any) -> str | None:
    """Why this wrapper cannot get a new reducer, if it cannot."""
    if getattr(wrapper, "_delay_all_reduce_all_params", False):
        return "it delays every all-reduce"
    if not _has_known_insides(wrapper):
        return f"freezable does not know the insides of torch {torch.__version__}"
    if wrapper._use_python_reducer:
        return "it uses the compiler's Python reducer"
    if wrapper.mixed_precision is not None:
        return "it has a mixed_precision of its own"
    if any(hasattr(param, "_in_backward_optimizers") for param in wrapper.parameters()):
        return "it steps optimizers in the backward pass"
    return None


def _has_known_insides(wrapper: Any) -> bool:
    """Whether this version of torch has the private names that a new reducer needs."""
    return (
        all(hasattr(wrapper, name) for name in _IN_WRAPPER)
        and all(hasattr(wrapper.reducer, name) for name in _IN_REDUCER)
        and (not wrapper.static_graph or hasattr(wrapper, "_static_graph_delay_allreduce_enqueued"))
        and hasattr(torch.nn.parallel.distributed, "_find_tensors")
        and hasattr(torch.distributed.distributed_c10d, "_get_process_group_store")
    )


def reduced_parameters(wrapper: Any) -> list[nn.Parameter] | None:
    """The parameters that the reducer was built for, or None if it cannot say.

    It cannot if some have sparse gradients, or if this torch lacks the private method.
    """
    try:
        buckets = wrapper.reducer._get_zeros_like_grad_buckets()
    except (AttributeError, RuntimeError):
        return None
    return [param for bucket in buckets for param in bucket.parameters()]


def sparse_parameters(wrapper: Any) -> set[nn.Parameter]:
    """The parameters of which a reducer expects a sparse gradient, in every pass."""
    params: set[nn.Parameter] = set()
    for module in wrapper.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            params.update(module.parameters(recurse=False))
    return params


def delayed_parameters(wrapper: Any) -> dict[str, nn.Parameter]:
    """The parameters whose all-reduce is delayed, and the one whose gradient starts it."""
    delayed = set(getattr(wrapper, "_delay_all_reduce_params", ()))
    if not delayed:
        return {}
    return {
        name: param
        for name, param in wrapper.module.named_parameters()
        if param in delayed or _has_hook_of(wrapper, param)
    }


def _has_hook_of(wrapper: Any, param: Tensor) -> bool:
    """Whether one of the parameter's backward hooks is a method of the wrapper."""
    hooks = param._backward_hooks or {}
    return any(getattr(hook, "__self__", None) is wrapper for hook in hooks.values())


def some_rank_has_joined(wrapper: Any) -> bool:
    """Whether a rank has run out of batches under `join()`.

    Such a rank waits in an all-reduce that counts the others, so this takes part in that count.
    """
    config = getattr(wrapper, "_join_config", None)
    # Under `join()`, only the first of the joined objects counts the ranks.
    if not (config and config.enable and config.is_first_joinable):
        return False
    if config.throw_on_early_termination:  # then torch raises its own error, on every rank
        sys.modules["torch.distributed.algorithms.join"].Join.notify_join_context(wrapper).wait()
        return False
    running = torch.ones(1, device=wrapper.device)
    torch.distributed.all_reduce(running, group=wrapper.process_group)
    return bool(running.item() < wrapper.process_group.size())


def is_finished(wrapper: Any) -> bool:
    """False if the last backward pass brought only some of the gradients that were awaited."""
    try:
        wrapper.reducer._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


def awaits_its_graph(wrapper: Any) -> bool:
    """Whether the next backward pass will be recorded as the static graph."""
    return bool(wrapper.static_graph and not wrapper._static_graph_delay_allreduce_enqueued)


def stop_reducer(wrapper: Any) -> None:
    """Disconnect the reducer from autograd, so that backward passes average nothing."""
    wrapper.reducer._remove_autograd_hooks()
    if wrapper.static_graph:  # or DDP would average everything at the end of its first pass
        wrapper._static_graph_delay_allreduce_enqueued = True


def start_reducer(wrapper: Any) -> None:
    """Build a reducer for what is trainable now, with the settings of the stopped one."""
    hook_name = wrapper._get_ddp_logging_data().get("comm_hook", "")
    params, sparse = wrapper._build_params_for_reducer()
    names = wrapper._build_debug_param_to_name_mapping(params)
    wrapper._ddp_init_helper(params, sparse, names, wrapper.static_graph)
    wrapper._has_rebuilt_buckets = False
    if wrapper.static_graph:
        _set_static_graph(wrapper)
    _register_comm_hooks_again(wrapper, hook_name)


def _set_static_graph(wrapper: Any) -> None:
    """Tell the new reducer that the graph is static. That sets `static_graph` again."""
    # With either option set, torch would repeat a warning that the user has had already.
    find_unused = wrapper.find_unused_parameters
    wrapper.static_graph = False
    wrapper.find_unused_parameters = False
    wrapper._set_static_graph()
    wrapper.find_unused_parameters = find_unused


def _register_comm_hooks_again(wrapper: Any, hook_name: str) -> None:
    """Give the new reducer the old one's communication hooks. `hook_name` is from DDP's log."""
    hooks = wrapper._comm_hooks
    wrapper._comm_hooks = []
    for hook, state in hooks:
        _forget_buckets(state)
        wrapper.register_comm_hook(state, hook)
    for builtin in torch._C._distributed_c10d.BuiltinCommHookType.__members__.values():
        if str(builtin) == hook_name:  # only the log remembers these
            wrapper._register_builtin_comm_hook(builtin)


def _forget_buckets(state: Any) -> None:
    """Reset PowerSGD, which keeps tensors for each bucket. New buckets take two steps to settle."""
    module = sys.modules.get("torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook")
    if module and isinstance(state, module.PowerSGDState):
        for tensors in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
            tensors.clear()
        state.start_powerSGD_iter = max(state.start_powerSGD_iter, state.iter + 2)


def outputs_of(output: object) -> Iterable[Tensor]:
    """The tensors that DDP sees in the result of a forward pass."""
    find: Any = torch.nn.parallel.distributed._find_tensors
    return list(find(output))


def store_of(group: Any) -> Any:
    """The key-value store that the ranks of a process group share."""
    return torch.distributed.distributed_c10d._get_process_group_store(group)
