"""A cache's file among real processes: ranks that share it, a writer that dies, a full disk."""

import multiprocessing
import os
import resource
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.cached import assert_right, backbone, cached, warns_once
from support.processes import Scenarios
from torch import nn

from freezable import cache_outputs, freeze

scenario = Scenarios(__file__)
X = torch.randn(32, 4, generator=torch.Generator().manual_seed(1))


def new_path():
    """A path that all ranks have, in the folder that the test deletes."""
    paths = [Path(tempfile.mkdtemp(dir=sys.argv[1]), "cache")]
    dist.broadcast_object_list(paths)
    return paths[0]


def wide(path):
    torch.manual_seed(0)
    return cached(nn.Linear(4, 4096), path=path)


@scenario()
def two_ranks_train_on_one_file():
    def train(path):
        model = freeze(nn.Sequential(backbone(), nn.Linear(8, 1)), "0")
        cache = path and cache_outputs(model[0], path=path)
        wrapper = nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(wrapper.parameters(), 0.1)
        for _ in range(3):
            for rows in torch.randperm(32)[dist.get_rank() :: 2].split(5):
                optimizer.zero_grad()
                wrapper(X[rows]).square().mean().backward()
                optimizer.step()
            dist.barrier()
        return model.state_dict(), cache

    (ours, cache), (theirs, _) = train(new_path()), train(None)
    torch.testing.assert_close(ours, theirs)
    assert (cache.hits, cache.misses) == (32, 16)


def write_and_die(path):
    """Dies in a transaction so large that a part of it is in the file already."""
    module, cache = wide(path)
    module(X)
    size = path.stat().st_size
    kill = lambda: path.stat().st_size > size and os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
    cache._lookup.store._db.set_progress_handler(kill, 100)
    module(torch.randn(512, 4))


@scenario()
def a_writer_is_killed():
    path = new_path().with_name(f"of rank {dist.get_rank()}")
    writer = multiprocessing.get_context("fork").Process(target=write_and_die, args=[path])
    writer.start()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL
    assert Path(f"{path}-journal").exists()
    module, cache = wide(path)
    for x in (X[:2], X, X + 1, X + 1):
        assert_right(module, x)
    assert cache.hits == 64
    assert cache._lookup.store._db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@scenario()
def a_forked_process_opens_the_file_for_itself():
    module, cache = wide(new_path())
    module(X[:2])
    inherited = cache._lookup.store._db

    def work():
        assert_right(module, X)
        assert cache._lookup.store._db is not inherited

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    hits = cache.hits
    assert_right(module, X)
    assert (child.exitcode, cache.hits - hits) == (0, 32)


@scenario()
def the_disk_is_full():
    module, cache = wide(new_path().with_name(f"of rank {dist.get_rank()}"))
    module(X[:8])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with warns_once("SQLite reports.*has room"):
            for x in (X[8:], X[8:], X[:8], X):
                assert_right(module, x)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert cache.hits == 16


@scenario()
def memory_stays_within_the_limit():
    def used():
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024

    if sys.platform == "linux" and not dist.get_rank():
        module, _ = cached(nn.Linear(4, 2**15), max_bytes=2**24)
        module(X[:4])
        before = used()
        for step in range(90):  # nearly three times the limit
            module(torch.randn(4, 4))
            module.bias.data += step == 60
        assert used() - before < 2**24 + 2**22  # a batch and its copies


@pytest.mark.slow
@pytest.mark.parametrize("name", scenario.names)
def test_scenario(name):
    scenario.check(name)


if __name__ == "__main__":
    scenario.main()
