"""Checking that all ranks have frozen the same things.

Each rank freezes by itself. If one made another change than the rest, or none, their reducers would
differ, and the job would hang or average the wrong gradients. So after a change the ranks meet and
compare what they train, and any difference is an error that names the parameters.

A *reducer* is the part of DDP that averages gradients. Gradients are *unsynchronised* if they have
not been averaged over the ranks, as after a pass under `no_sync()`.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..._core.record import record_of
from ..._errors import FreezableError, listing
from .reducer import some_rank_has_joined, store_of

_SAME_CALLS = "Make the same change on every rank, before the same step."


def what_trains(param: nn.Parameter) -> int:
    """A number by which the ranks compare how much of a parameter trains.

    It is 0 if none of it does, 1 if all of it does, and otherwise 1 plus a hash of which entries
    are frozen.
    """
    if not param.requires_grad:
        return 0
    record = record_of(param)
    if record and record.entry_freezes:
        return 1 + record.entry_freezes.digest
    return 1


class _Tally(NamedTuple):
    """What one rank says of a parameter, or the sum of that over all ranks."""

    trains: int
    trains_squared: int
    has_gradient: int
    has_sparse_gradient: int

    def is_unanimous(self, ranks: int) -> bool:
        """The ranks' numbers from `what_trains` are all equal just if their variance is zero."""
        return self.trains**2 == self.trains_squared * ranks


def agree(
    wrapper: DistributedDataParallel,
    params: dict[str, nn.Parameter],
    changed: list[str],
    unsynchronised: bool,
) -> bool:
    """Check that all ranks train the same entries, and average the gradients gathered so far.

    `changed` names the parameters that this rank froze or unfroze, for an error message.
    `unsynchronised` says whether this rank may have gradients that were not averaged. Returns
    whether that was so on any rank, since only then are they averaged here.
    """
    group = wrapper.process_group
    _meet(wrapper, changed)
    totals, any_unsynchronised = _sum_over_ranks(wrapper, params, unsynchronised)
    split = [name for name, total in zip(params, totals) if not total.is_unanimous(group.size())]
    if split:
        raise FreezableError(
            f"{listing(split)} are trainable on some ranks and frozen on others, wholly or in some "
            f"entries, so the ranks would drift apart. {_SAME_CALLS}"
        )
    if any_unsynchronised:
        for param, total in zip(params.values(), totals):
            if not total.has_gradient:
                continue
            if param.grad is None:  # another rank has one, and waits for ours
                zeros = torch.zeros_like(param)
                param.grad = zeros.to_sparse(1) if total.has_sparse_gradient else zeros
            param.grad = average(param.grad, group)
    return any_unsynchronised


def _meet(wrapper: DistributedDataParallel, changed: list[str]) -> None:
    """Wait until every rank has come to compare, and raise if one never will."""
    if some_rank_has_joined(wrapper):
        raise FreezableError(
            f"Rank {dist.get_rank()} froze or unfroze {listing(changed) or 'parameters'} inside "
            "join(), after another rank had run out of batches, and that rank cannot follow. "
            "Make changes between two join() blocks, and give every rank at least one batch."
        )
    if not _all_arrive(wrapper.process_group):
        raise FreezableError(
            f"Rank {dist.get_rank()} froze or unfroze {listing(changed) or 'parameters'} and "
            f"waited for the other ranks to do the same, but not all of them did. {_SAME_CALLS}"
        )


def _sum_over_ranks(
    wrapper: DistributedDataParallel, params: dict[str, nn.Parameter], unsynchronised: bool
) -> tuple[list[_Tally], bool]:
    """In one all-reduce: each parameter's summed tally, and whether any rank is unsynchronised."""
    rows: list[tuple[int, ...]] = []
    for param in params.values():
        trains = what_trains(param)
        is_sparse = param.grad is not None and param.grad.is_sparse
        rows.append(_Tally(trains, trains**2, param.grad is not None, is_sparse))
    rows.append((unsynchronised,) * len(_Tally._fields))  # one more row carries this flag
    counts = torch.tensor(rows, dtype=torch.int64, device=wrapper.device)
    dist.all_reduce(counts, group=wrapper.process_group)
    *totals, last_row = counts.tolist()
    return [_Tally(*total) for total in totals], bool(last_row[0])


def average(gradient: torch.Tensor, group: "dist.ProcessGroup") -> torch.Tensor:
    """The mean of a gradient over the ranks, as a new tensor."""
    share = gradient.detach() / group.size()
    dist.all_reduce(share, group=group)
    return share


def _all_arrive(group: "dist.ProcessGroup") -> bool:
    """A barrier that gives up just before the group's own timeout would end the job.

    Returns whether all ranks arrived. It goes through the group's key-value store, because a
    collective would pair up with the all-reduce of gradients on a rank that has changed nothing.
    """
    store = store_of(group)
    earlier_arrivals = store.add("freezable/arrivals", 1) - 1
    meeting, place = divmod(earlier_arrivals, group.size())
    is_last_to_arrive = place == group.size() - 1
    if is_last_to_arrive:
        store.delete_key(f"freezable/met/{meeting - 1}")
        store.set(f"freezable/met/{meeting}", "")
    try:
        store.wait([f"freezable/met/{meeting}"], store.timeout * 0.9)
    except RuntimeError:
        store.add("freezable/arrivals", -1)  # this rank leaves, so it must not count next time
        return False
    return True
