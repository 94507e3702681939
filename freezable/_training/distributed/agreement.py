"""Checking that all ranks have frozen the same things.

Each rank freezes by itself. If the ranks did not all make the same change, their reducers would
differ, and the job would hang or average the wrong gradients. So after a change the ranks meet and
compare what they train, and any difference is an error that names the parameters.

A *reducer* is the part of DDP that averages gradients. A pass under `no_sync()` leaves them
unaveraged.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..._core.record import record_of
from ..._errors import FreezableError, listing
from .reducer import count_joined_ranks, store_of

_SAME_CHANGE_ADVICE = "Make the same change on every rank, before the same step."

#: The two usual results of `freeze_code`.
FROZEN = 0
TRAINS_WHOLE = 1


def freeze_code(param: nn.Parameter) -> int:
    """A number by which the ranks compare how much of a parameter trains.

    It is `FROZEN`, `TRAINS_WHOLE`, or a larger number that is a hash of which entries are frozen.
    """
    if not param.requires_grad:
        return FROZEN
    record = record_of(param)
    if record and record.entry_freezes:
        # The hash is 0 only if no entry is frozen. It has 24 bits, so a code's square is at most
        # 2**48, and the sum of the squares in `_Tally` fits in an int64 for fewer than 2**15 ranks.
        return TRAINS_WHOLE + record.entry_freezes.frozen_entries_hash
    return TRAINS_WHOLE


class _Tally(NamedTuple):
    """What one rank says of a parameter, or the sum of that over all ranks."""

    code: int
    code_squared: int
    ranks_with_gradient: int
    ranks_with_sparse_gradient: int

    def is_unanimous(self, ranks: int) -> bool:
        """Whether all ranks gave the same `freeze_code`, judging by the sums over the ranks.

        The codes are all equal exactly if their variance is zero, that is, if the mean of their
        squares equals the square of their mean. Multiplying both by `ranks**2` keeps them integers.
        """
        sum_of_codes, sum_of_squares = self.code, self.code_squared
        return sum_of_squares * ranks == sum_of_codes**2


class _Totals(NamedTuple):
    """What all the ranks say together."""

    tallies: list[_Tally]
    some_rank_is_accumulating: bool


def compare_ranks_and_average(
    wrapper: DistributedDataParallel,
    params: dict[str, nn.Parameter],
    names_for_error: list[str],
    *,
    may_have_unaveraged_gradients: bool,
) -> bool:
    """Check that all ranks train the same entries, and average any unaveraged gradients.

    After a change, DDP may never average the gradients from earlier passes under `no_sync()`, for
    example if nothing trains in the last pass. So if any rank sets `may_have_unaveraged_gradients`,
    all ranks average their gradients here and return True. Otherwise they return False.

    `names_for_error` are the parameters that this rank froze or unfroze. Only messages use them.
    """
    group = wrapper.process_group
    _wait_for_all_ranks(wrapper, names_for_error)
    totals = _sum_over_ranks(wrapper, params, is_accumulating=may_have_unaveraged_gradients)
    disputed = [
        name for name, tally in zip(params, totals.tallies) if not tally.is_unanimous(group.size())
    ]
    if disputed:
        raise FreezableError(
            f"{listing(disputed)} are trainable on some ranks and frozen on others, wholly or in "
            f"some entries, so the ranks would drift apart. {_SAME_CHANGE_ADVICE}"
        )
    if totals.some_rank_is_accumulating:
        for param, tally in zip(params.values(), totals.tallies):
            _average_gradient_of(param, tally, group)
    return totals.some_rank_is_accumulating


def _wait_for_all_ranks(wrapper: DistributedDataParallel, names_for_error: list[str]) -> None:
    """Wait until every rank has reached this comparison, and raise if some rank never will."""
    changed = listing(names_for_error) or "parameters"
    if count_joined_ranks(wrapper) > 0:
        raise FreezableError(
            f"Rank {dist.get_rank()} froze or unfroze {changed} inside "
            "join(), after another rank had run out of batches, and that rank cannot follow. "
            "Make changes between two join() blocks, and give every rank at least one batch."
        )
    all_arrived = _wait_at_barrier(wrapper.process_group)
    if not all_arrived:
        raise FreezableError(
            f"Rank {dist.get_rank()} froze or unfroze {changed} and waited for the other ranks to "
            f"do the same, but not all of them did. {_SAME_CHANGE_ADVICE}"
        )


def _sum_over_ranks(
    wrapper: DistributedDataParallel, params: dict[str, nn.Parameter], *, is_accumulating: bool
) -> _Totals:
    """Add up what the ranks say, in one all-reduce of a table.

    The table has a row for each parameter's tally, and a last row filled with `is_accumulating`.
    """
    rows: list[tuple[int, ...]] = [_own_tally(param) for param in params.values()]
    rows.append((is_accumulating,) * len(_Tally._fields))
    table = torch.tensor(rows, dtype=torch.int64, device=wrapper.device)
    dist.all_reduce(table, group=wrapper.process_group)
    *param_rows, last_row = table.tolist()
    tallies = [_Tally(*row) for row in param_rows]
    return _Totals(tallies, some_rank_is_accumulating=last_row[0] > 0)


def _own_tally(param: nn.Parameter) -> _Tally:
    code = freeze_code(param)
    return _Tally(
        code=code,
        code_squared=code**2,
        ranks_with_gradient=int(param.grad is not None),
        ranks_with_sparse_gradient=int(param.grad is not None and param.grad.is_sparse),
    )


def _average_gradient_of(param: nn.Parameter, tally: _Tally, group: "dist.ProcessGroup") -> None:
    """Replace `param.grad` by its mean over the ranks, if any rank has one."""
    if tally.ranks_with_gradient == 0:
        return
    if param.grad is None:  # another rank has a gradient, so this rank must join the all-reduce
        zeros = torch.zeros_like(param)
        # All ranks need the same layout. An embedding's sparse gradient is sparse in its rows only.
        param.grad = zeros.to_sparse(1) if tally.ranks_with_sparse_gradient else zeros
    param.grad = mean_over_ranks(param.grad, group)


def mean_over_ranks(gradient: torch.Tensor, group: "dist.ProcessGroup") -> torch.Tensor:
    """The mean of a gradient over the ranks, as a new tensor."""
    share = gradient.detach() / group.size()
    dist.all_reduce(share, group=group)
    return share


def _wait_at_barrier(group: "dist.ProcessGroup") -> bool:
    """Wait for all ranks to call this, and return whether they did so in time.

    The wait ends just before the group's own timeout would end the job. It uses the group's
    key-value store, and not `dist.barrier()`. A rank that has changed nothing goes on to all-reduce
    its gradients, and `dist.barrier()` would be wrongly paired with that all-reduce.

    Each time that the ranks wait here is a *meeting*, and one counter counts all arrivals. With 4
    ranks, arrivals 0 to 3 belong to meeting 0, and 4 to 7 to meeting 1. The last rank to arrive
    deletes the previous meeting's key, and sets the key for which they all wait.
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
