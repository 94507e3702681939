"""`verify`: watching one real training step for everything that fails silently."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from torch import nn
from torch.optim import Optimizer

from ..._errors import VerificationError, check_type, warn
from ..._selectors import Selection, Selector
from ..._torch.hooks import Handle
from ..._torch.tree import check_module
from ..._training.distributed.sharded import refuse_partitioned_params
from . import moved, settings, training
from .check import Check
from .snapshot import Snapshot

#: The checks, in the order in which the error message lists their findings.
CHECKS: list[type[Check]] = [
    moved.MovedByStaleGradient,
    moved.MovedWithoutGradient,
    moved.EntriesMoved,
    moved.BuffersMovedInTraining,
    moved.BuffersMovedInEval,
    training.InNoOptimizer,
    training.NoGradient,
    training.DroppedByBlock,
    settings.FlagOverruled,
    settings.ModeOverruled,
    settings.FreezesNothing,
    training.Recomputed,
    settings.LeftInEval,
    settings.UnusedCache,
    training.UpdatesVanish,
]


def verify(
    module: nn.Module, *optimizers: Optimizer, ignore: Selector = ()
) -> AbstractContextManager[None]:
    """Check one real training step, and raise one `VerificationError` with all that is wrong.

    >>> optimizer = torch.optim.SGD(freezable.freeze(model, "encoder").parameters(), lr=0.1)
    >>> with freezable.verify(model, optimizer):
    ...     model(torch.randn(3, 4)).sum().backward()
    ...     optimizer.step()

    Put the forward pass, `backward()` and `optimizer.step()` inside the `with` statement. It finds
    frozen parameters and statistics that change, trainable parameters that get no gradient or are
    in no optimizer, freezes that other code has overruled, and attempts to freeze that do nothing.
    It keeps checksums rather than copies, and does not alter the step.

    Args:
        module: Any module.
        optimizers: All the optimizers that train it. If you pass none, it does not check that each
            trainable parameter is in one.
        ignore: A selector for the parts not to report on.

    Returns:
        A context manager.

    Raises:
        VerificationError: At the end of the `with` statement, if the step has faults. What may be
            intended, such as dropout that is left in eval mode, gets only a warning.
    """
    check_module(module)
    refuse_partitioned_params(module)  # under FSDP1 or ZeRO-3, we would see only this rank's shards
    for optimizer in optimizers:
        check_type("optimizers", optimizer, Optimizer)
    return _verify(module, optimizers, ignore)


@contextmanager
def _verify(module: nn.Module, optimizers: Sequence[Optimizer], ignore: Selector) -> Iterator[None]:
    """The context manager that `verify` returns.

    Each check judges the step from a snapshot of the model before it, another snapshot after it,
    and any hooks of its own. This is a separate function so that `verify` refuses bad arguments at
    the call, and not at `with`.
    """
    before = Snapshot(module)
    ignored = Selection(before.paths, [ignore])
    checks = [cls(before, optimizers) for cls in CHECKS]
    with contextlib.ExitStack() as handles:
        for check in checks:
            handle = handles.enter_context(Handle())  # removes the check's hooks when the step ends
            check.watch(handle)
        yield
    _report(checks, after=Snapshot(module), ignored=ignored)


def _report(checks: list[Check], after: Snapshot, ignored: Selection) -> None:
    """Give each check's warning, and raise one error with all the faults."""
    faults = []
    for check in checks:
        paths = _reportable(check.faulty_paths(after), ignored)
        if not paths:
            continue
        if check.warns:
            warn(check.describe(paths))
        else:
            faults.append(check.describe(paths))
    if faults:
        raise VerificationError("\n- ".join(["This training step has faults.", *faults]))


def _reportable(paths: Iterable[str], ignored: Selection) -> list[str]:
    """Each path once, apart from those that the user ignores."""
    return [path for path in dict.fromkeys(paths) if not _is_ignored(path, ignored)]


def _is_ignored(name: str, ignored: Selection) -> bool:
    """Whether the user ignores the module or tensor that has this name.

    A check may also name a plain attribute, such as "head.requires_grad" after the mistake
    `model.head.requires_grad = False`. That name is ignored if `head` is ignored.
    """
    paths = ignored.paths
    while name not in paths.by_name:
        name = name.rpartition(".")[0]
    return paths.objects[paths.by_name[name]] in ignored
