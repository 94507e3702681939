"""What the ranks of a DDP wrapper say to each other when the trainable parameters change."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._errors import FreezableError, listing
from .._state._record import record_of
from .._torch._reducer import some_rank_has_joined, store_of

_SAME_CALLS = "Make the same change on every rank, before the same step."


def what_trains(param: nn.Parameter) -> int:
    """0 for nothing, 1 for all of it, and otherwise a number that stands for its frozen entries."""
    if not param.requires_grad:
        return 0
    record = record_of(param)
    return 1 + record.entries.digest if record and record.entries else 1


def agree(
    wrapper: DistributedDataParallel,
    params: dict[str, nn.Parameter],
    changed: list[str],
    unsynchronised: bool,
) -> bool:
    """Check that all ranks train the same entries, and average the gradients gathered so far.

    Returns whether any rank had `unsynchronised` gradients.
    """
    group = wrapper.process_group
    if some_rank_has_joined(wrapper):
        raise FreezableError(
            f"Rank {dist.get_rank()} froze or unfroze {listing(changed) or 'parameters'} inside "
            "join(), after another rank had run out of batches, and that rank cannot follow. "
            "Make changes between two join() blocks, and give every rank at least one batch."
        )
    if not _all_arrive(group):
        raise FreezableError(
            f"Rank {dist.get_rank()} froze or unfroze {listing(changed) or 'parameters'} and "
            f"waited for the other ranks to do the same, but not all of them did. {_SAME_CALLS}"
        )
    mine = [
        (trains, trains**2, p.grad is not None, p.grad is not None and p.grad.is_sparse)
        for p in params.values()
        for trains in [what_trains(p)]
    ]
    counts = torch.tensor([*mine, (unsynchronised,) * 4], dtype=torch.int64, device=wrapper.device)
    dist.all_reduce(counts, group=group)
    *totals, (any_unsynchronised, *_) = counts.tolist()

    # The ranks' numbers are all equal if and only if their variance is zero.
    if split := [name for name, row in zip(params, totals) if row[0] ** 2 != row[1] * group.size()]:
        raise FreezableError(
            f"{listing(split)} are trainable on some ranks and frozen on others, wholly or in some "
            f"entries, so the ranks would drift apart. {_SAME_CALLS}"
        )
    if any_unsynchronised:
        for param, (_, _, has_gradient, is_sparse) in zip(params.values(), totals):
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
