"""DDP's reducer, which averages the gradients of a fixed list of parameters.

torch has no public way to change that list. So this file builds a new reducer from the private
parts that DDP's own `__init__` uses, and `why_cannot_rebuild` says beforehand if that cannot work.

A *wrapper* is a `DistributedDataParallel`.
"""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join

#: What the functions here need of a wrapper, and of its reducer.
_NEEDED_IN_WRAPPER = (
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
_NEEDED_IN_REDUCER = ("_check_reducer_finalized", "_remove_autograd_hooks")


def why_cannot_rebuild(wrapper: Any) -> str | None:
    """Why this wrapper cannot get a new reducer, in words for an error, or None if it can.

    `build_reducer` repeats only DDP's ordinary set-up. Under each DDP option that is refused here,
    DDP either does not use the reducer, or sets the reducer up in further steps.
    """
    if getattr(wrapper, "_delay_all_reduce_all_params", False):
        return "it delays every all-reduce"
    if not _has_needed_private_names(wrapper):
        return f"freezable does not know the insides of torch {torch.__version__}"
    if wrapper._use_python_reducer:
        return "it uses the compiler's Python reducer"
    if wrapper.mixed_precision is not None:
        return "it has a mixed_precision of its own"
    if any(hasattr(param, "_in_backward_optimizers") for param in wrapper.parameters()):
        return "it steps optimizers in the backward pass"
    return None


def _has_needed_private_names(wrapper: Any) -> bool:
    """Whether this version of torch has the private names that a new reducer needs."""
    return (
        all(hasattr(wrapper, name) for name in _NEEDED_IN_WRAPPER)
        and all(hasattr(wrapper.reducer, name) for name in _NEEDED_IN_REDUCER)
        and (not wrapper.static_graph or hasattr(wrapper, "_static_graph_delay_allreduce_enqueued"))
        and hasattr(torch.nn.parallel.distributed, "_find_tensors")
        and hasattr(torch.distributed.distributed_c10d, "_get_process_group_store")
    )


def reduced_parameters(wrapper: Any) -> list[nn.Parameter] | None:
    """The parameters that the reducer was built for, or None if the reducer cannot list them.

    It cannot list them if some have sparse gradients, or if this torch lacks the private method.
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
    """The parameters that the user has passed to DDP's options for a delayed all-reduce, by name.

    DDP averages the `delay_all_reduce_named_params` outside the reducer, once the gradient of
    `param_to_hook_all_reduce` is ready. The result has the parameters of both options.
    """
    delayed = set(getattr(wrapper, "_delay_all_reduce_params", ()))
    if not delayed:
        return {}
    # DDP does not store `param_to_hook_all_reduce`, so find it by the hook that DDP has put on it.
    return {
        name: param
        for name, param in wrapper.module.named_parameters()
        if param in delayed or _has_hook_of(wrapper, param)
    }


def _has_hook_of(wrapper: Any, param: Tensor) -> bool:
    """Whether one of the parameter's backward hooks is a method of the wrapper."""
    hooks = param._backward_hooks or {}
    return any(getattr(hook, "__self__", None) is wrapper for hook in hooks.values())


def count_joined_ranks(wrapper: Any) -> int:
    """Count the ranks that have run out of batches under `join()`, or return 0 if we cannot count.

    Under `join()`, each forward pass starts with an all-reduce that counts the running ranks. A
    rank that has *joined*, or run out of batches, waits for that all-reduce. This function counts
    by running an extra one, so every running rank has to call it before the same pass.

    If the result is not 0, the caller has to raise. The joined ranks have taken the extra
    all-reduce for the start of a forward pass, and so are out of step with the running ranks.
    """
    config: Any = getattr(wrapper, "_join_config", None)
    if not _can_count_joined_ranks(config):
        return 0
    if config.throw_on_early_termination:
        Join.notify_join_context(wrapper).wait()  # raises torch's own error if any rank has joined
        return 0
    running = torch.ones(1, device=wrapper.device)
    torch.distributed.all_reduce(running, group=wrapper.process_group)
    return int(wrapper.process_group.size() - running.item())


def _can_count_joined_ranks(join_config: Any) -> bool:
    """Whether a wrapper is under `join()`, as the first of the objects that were given to `Join`.

    torch counts the running ranks only through that first object.
    """
    return join_config is not None and join_config.enable and join_config.is_first_joinable


def has_finished_last_backward(wrapper: Any) -> bool:
    """False if the last backward pass brought only some of the gradients that were awaited."""
    try:
        wrapper.reducer._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


def will_record_static_graph(wrapper: Any) -> bool:
    """Whether the next backward pass will be recorded as the static graph."""
    return bool(wrapper.static_graph and not wrapper._static_graph_delay_allreduce_enqueued)


def stop_reducer(wrapper: Any) -> None:
    """Disconnect the reducer from autograd, so that backward passes average nothing."""
    wrapper.reducer._remove_autograd_hooks()
    if wrapper.static_graph:
        # While this is False, DDP averages everything at the end of the next backward pass.
        wrapper._static_graph_delay_allreduce_enqueued = True


def build_reducer(wrapper: Any) -> None:
    """Build a reducer for what is trainable now, with the settings of the stopped reducer."""
    # Only DDP's log names a built-in communication hook. Read it now, before the log is replaced.
    logged_hook_name = wrapper._get_ddp_logging_data().get("comm_hook", "")
    # These steps repeat the end of DDP's `__init__`. `_ddp_init_helper` replaces `wrapper.reducer`.
    params, expects_sparse = wrapper._build_params_for_reducer()
    names = wrapper._build_debug_param_to_name_mapping(params)
    wrapper._ddp_init_helper(params, expects_sparse, names, wrapper.static_graph)
    wrapper._has_rebuilt_buckets = False
    if wrapper.static_graph:
        _set_static_graph_without_warnings(wrapper)
    _register_comm_hooks_again(wrapper, logged_hook_name)


def _set_static_graph_without_warnings(wrapper: Any) -> None:
    """Tell the new reducer that the graph is static, and leave the wrapper's options unchanged."""
    find_unused = wrapper.find_unused_parameters
    wrapper.find_unused_parameters = False  # or torch repeats its warning that this is needless
    wrapper.static_graph = False  # or torch only warns that it is set already, and returns
    wrapper._set_static_graph()  # this sets `static_graph` back to True
    wrapper.find_unused_parameters = find_unused


def _register_comm_hooks_again(wrapper: Any, logged_hook_name: str) -> None:
    """Give the new reducer the communication hooks of the old reducer.

    The wrapper lists its Python hooks. A built-in hook is known only by its name in DDP's log.
    """
    python_hooks = wrapper._comm_hooks
    wrapper._comm_hooks = []  # `register_comm_hook` lists each again
    for hook, state in python_hooks:
        _reset_power_sgd(state)
        wrapper.register_comm_hook(state, hook)
    for builtin in torch._C._distributed_c10d.BuiltinCommHookType.__members__.values():
        if str(builtin) == logged_hook_name:
            wrapper._register_builtin_comm_hook(builtin)


def _reset_power_sgd(state: Any) -> None:
    """If a hook's state is PowerSGD's, drop the tensors that it keeps for each old bucket."""
    # If nobody has imported that module, the state cannot be of its class.
    module = sys.modules.get("torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook")
    if module is None or not isinstance(state, module.PowerSGDState):
        return
    for tensors in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
        tensors.clear()
    # A new reducer's buckets take two steps to settle, so compression pauses for that long.
    state.start_powerSGD_iter = max(state.start_powerSGD_iter, state.iter + 2)


def tensors_in_output(output: object) -> Iterable[Tensor]:
    """The tensors that DDP sees in the result of a forward pass."""
    find: Any = torch.nn.parallel.distributed._find_tensors
    return list(find(output))


def store_of(group: Any) -> Any:
    """The key-value store that the ranks of a process group share."""
    return torch.distributed.distributed_c10d._get_process_group_store(group)
