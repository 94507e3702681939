"""Ctrl-C and `fork`, which can come in the middle of any call."""

import itertools
import multiprocessing
import os
import threading

import pytest
from support.models import both_kinds, container, interrupted, observe
from torch import nn

from freezable import as_frozen, freeze, unfreeze


@both_kinds
def test_a_ctrl_c_in_a_block_never_freezes_for_good(build):
    model, unmended = build(tied=True), 0
    before = observe(model)

    def run():
        with as_frozen(model):
            pass

    run()
    for at in itertools.count():
        if not interrupted(run, at):
            break
        if observe(model) != before:
            unmended += 1
            assert observe(unfreeze(model, partial=False)) == before
        assert not any("train" in vars(module) for module in model.modules())
    assert at > 100
    assert unmended == 1  # just as `__exit__` starts, nothing of ours can react


def test_a_full_unfreeze_ends_only_the_blocks_that_nothing_else_can(model):
    before, block = observe(model), model.as_frozen()
    block.__enter__()
    assert model.unfreeze(partial=False).num_trainable == 0
    del block
    assert model.num_trainable == 0
    assert observe(model.unfreeze(partial=False)) == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_fork_while_another_thread_is_in_a_call():
    started, may_end = threading.Event(), threading.Event()

    class Slow(nn.Linear):
        def train(self, mode=True):
            started.set()
            may_end.wait(60)
            return super().train(mode)

    other = freeze(container(fc=nn.Linear(1, 1)))
    thread = threading.Thread(target=freeze, args=[Slow(1, 1)])
    thread.start()
    started.wait()
    child = multiprocessing.get_context("fork").Process(target=lambda: unfreeze(other.eval()))
    child.start()
    child.join(20)
    may_end.set()
    thread.join()
    child.kill()
    assert child.exitcode == 0
