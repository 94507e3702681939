"""What the ranks of a DDP wrapper say to each other when the trainable parameters change."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._errors import FreezableError, listing
from .._torch._reducer import store_of

_SAME_CALLS = "Make the same change on every rank, before the same step."


def agree(
    wrapper: DistributedDataParallel,
    params: dict[str, nn.Parameter],
    changed: list[str],
    unsynchronised: bool,
) -> bool:
    """Check that all ranks train the same parameters, and average the gradients gathered so far.

    Returns whether any rank had `unsynchronised` gradients.
    """
    group = wrapper.process_group
    if not _all_arrive(group):
        raise FreezableError(
            f"Rank {dist.get_rank()} froze or unfroze {listing(changed) or 'parameters'} and "
            f"waited for the other ranks to do the same, but not all of them did. {_SAME_CALLS}"
        )
    mine = [
        (p.requires_grad, p.grad is not None, p.grad is not None and p.grad.is_sparse)
        for p in params.values()
    ]
    counts = torch.tensor([*mine, (unsynchronised,) * 3], dtype=torch.int32, device=wrapper.device)
    dist.all_reduce(counts, group=group)
    *totals, (any_unsynchronised, _, _) = counts.tolist()

    if split := [name for name, (ranks, _, _) in zip(params, totals) if 0 < ranks < group.size()]:
        raise FreezableError(
            f"{listing(split)} are trainable on some ranks and frozen on others, so the ranks "
            f"would drift apart. {_SAME_CALLS}"
        )
    if any_unsynchronised:
        for param, (_, has_gradient, is_sparse) in zip(params.values(), totals):
            if has_gradient:
                if param.grad is None:
                    zeros = torch.zeros_like(param)
                    param.grad = zeros.to_sparse(1) if is_sparse else zeros
                param.grad = average(param.grad, group)
    return bool(any_unsynchronised)


def average(gradient: torch.Tensor, group: "dist.ProcessGroup") -> torch.Tensor:
    share = gradient.detach() / group.size()
    dist.all_reduce(share, group=group)
    return share


def _all_arrive(group: "dist.ProcessGroup") -> bool:
    """A barrier that gives up just before the group's own timeout would end the job.

    It goes through the store: a collective would pair up with the gradients of a rank that has
    changed nothing.
    """
    store = store_of(group)
    meeting, place = divmod(store.add("freezable/arrivals", 1) - 1, group.size())
    if place == group.size() - 1:
        store.delete_key(f"freezable/met/{meeting - 1}")
        store.set(f"freezable/met/{meeting}", "")
    try:
        store.wait([f"freezable/met/{meeting}"], store.timeout * 0.9)
    except RuntimeError:
        store.add("freezable/arrivals", -1)
        return False
    return True
