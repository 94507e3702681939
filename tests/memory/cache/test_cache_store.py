"""The limit on a cache's size, and its file."""

import contextlib
import hashlib
import os
import shutil
import sqlite3
from pathlib import Path

import pytest
import torch
from support.cached import Function, assert_right, backbone, cached, warns_once
from torch import nn

from freezable import FreezableError, cache_outputs
from freezable._memory.cache.store import Store

FIXTURE = Path(__file__).parents[2] / "fixtures" / "cache-1.sqlite"
X = torch.randn(64, 4, generator=torch.Generator().manual_seed(1))


class Scaled(nn.Module):
    def forward(self, x):
        return x * int(os.environ.get("CACHE_SCALE", "1"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache"


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


def epoch(module, cache):
    hits = cache.hits
    for rows in torch.randperm(len(X)).split(4):
        assert_right(module, X[rows])
    return cache.hits - hits


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_full_cache_keeps_what_it_has_until_the_weights_change(on_disk, path):
    module, cache = cached(nn.Linear(4, 2048), max_bytes=2**18, path=path if on_disk else None)
    for _ in range(2):
        first, second, third = (epoch(module, cache) for _ in range(3))
        assert first == 0
        assert 20 <= second <= third <= 2**18 // 8192
        module.bias.data += 1
    assert not on_disk or path.stat().st_size <= 2**18


def test_a_later_run_is_served_after_one_batch(path):
    assert epoch(*cached(backbone(), path=path)) == 0
    assert epoch(*cached(backbone(), path=str(path))) == 60
    other = backbone()
    other[0].bias.data += 1
    assert epoch(*cached(other, path=path)) == 0
    assert [file.name for file in path.parent.iterdir()] == ["cache"]


@pytest.mark.parametrize("new_samples_first", [False, True])
def test_entries_from_other_code_are_never_served(new_samples_first, path, monkeypatch):
    epoch(*cached(Scaled(), path=path))
    monkeypatch.setenv("CACHE_SCALE", "2")
    module, cache = cached(Scaled(), path=path)
    for _ in range(2 * new_samples_first):
        assert_right(module, X[:4] + 1)
    assert [epoch(module, cache), epoch(module, cache)] == [0, 64]
    monkeypatch.delenv("CACHE_SCALE")
    assert epoch(module, cache) == 64


def test_a_small_change_between_two_runs_misses_under_autocast(path):
    for mean, hits in [(0.5, 0), (0.505, 0), (0.5, 60)]:
        module = Function(lambda m, x, mean=mean: m.body(x - mean), body=backbone())
        with torch.autocast("cpu"):
            assert epoch(*cached(module, path=path)) == hits


def test_a_busy_file_is_a_miss_for_that_call_alone(path):
    module, cache = cached(backbone(), path=path)
    cache._lookup.store._db.execute("PRAGMA busy_timeout = 1")
    module(X[:4])
    for lock in ("EXCLUSIVE", "IMMEDIATE"):  # the second lets others read
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute(f"BEGIN {lock}")
            assert_right(module, X[:8])
    assert "2 calls passed it by because its file is busy" in repr(cache)
    assert [epoch(module, cache), epoch(module, cache)] == [4, 64]


def test_no_output_that_failed_its_check_reaches_the_file(path):
    module, _ = cached(Function(lambda _, x: x - x.mean(0)), path=path)
    with warns_once("mixes"):
        module(X)
    assert sql(path, "SELECT count(*) FROM entries") == [(2,)]  # the kept sample and its output


@pytest.mark.parametrize("data", ["zeroblob(length(data))", "NULL", "'text'"])
def test_damaged_entries_are_computed_again(data, path):
    module, cache = cached(backbone(), path=path)
    epoch(module, cache)
    sql(path, f"UPDATE entries SET data = {data} WHERE rowid % 2 AND rowid > 2")
    assert [epoch(module, cache), epoch(module, cache)] == [32, 64]


def test_a_file_that_is_destroyed_in_use(path):
    module, cache = cached(backbone(), path=path)
    epoch(module, cache)
    path.write_bytes(b"something else" * 1000)
    with warns_once("SQLite reports.*Delete a damaged file"):
        assert epoch(module, cache) == 0
    assert path.read_bytes() == b"something else" * 1000


@pytest.mark.parametrize("kind", ["text", "weights", "database", "newer", "cut"])
def test_another_file_is_refused_and_left_as_it_is(kind, path):
    if kind == "text":
        path.write_text("x")
    elif kind == "weights":
        torch.save(X, path)
    elif kind == "database":
        sql(path, "CREATE TABLE entries (key)")
    elif kind == "newer":
        sql(shutil.copy(FIXTURE, path), "PRAGMA user_version = 2")
    else:
        path.write_bytes(FIXTURE.read_bytes()[:5000])
    before, module = path.read_bytes(), backbone()
    pattern = {"newer": "Upgrade", "cut": "damaged cache, delete it"}.get(kind, "is not a cache")
    with pytest.raises(FreezableError, match=pattern):
        cache_outputs(module, path=path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
    assert "forward" not in vars(module)


def test_a_folder_and_a_missing_folder_are_refused(path):
    for unfit in (path.parent, path / "cache"):
        with pytest.raises(FreezableError, match="a file in a folder that exists"):
            cache_outputs(backbone(), path=unfit)


def test_the_stored_format(path, tmp_path):
    """The fixture has the entry that `old` is asked for, and a new file is laid out like it."""
    key, old = hashlib.sha256(b"sample").digest(), Store(str(shutil.copy(FIXTURE, path)), 2**20)
    assert old.read([b"absent", key]) == {1: b"output"}
    Store(str(new := tmp_path / "new"), 2**20).write(b"weights", {key: b"output"})
    queries = ["SELECT sql FROM sqlite_master", "SELECT key, owner, crc, data FROM entries"]
    for query in [*queries, "PRAGMA application_id", "PRAGMA user_version"]:
        assert sql(new, query) == sql(path, query)
    assert epoch(*cached(backbone(), path=path)) == 0


def test_a_hit_takes_as_many_steps_of_sqlite_however_many_entries_there_are():
    steps = []
    for count in (10, 5000):
        store, keys = Store(None, 2**30), [b"%d" % i for i in range(count)]
        store.write(b"weights", dict.fromkeys(keys, b"output"))
        steps.append([])
        store._db.set_progress_handler(lambda: steps[-1].append(1), 1)
        assert len(store.read(keys[-4:])) == 4
        assert store._make_room(b"weights", 8) == 0
    assert steps[0] == steps[1]
