"""The entries of a cache, in an SQLite database in memory or in a file.

The format: `application_id` is the bytes "frzc", `user_version` is `VERSION`, and the one table has
a row for each sample. `key` is a SHA-256 hash. `owner` comes from the hash of the module that made
the entry, and `writer` is not used. `data` is the bytes of the sample's output tensors, one after
another, and `crc` is the CRC-32 of `key` and `data`. A row whose owner is 0 is a kept input, as
`torch.save` writes a list of tensors.
"""

import contextlib
import os
import threading
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

from ..._errors import FreezableError, check_version
from .reasons import STORE_FAILS, Bypass, Obstacle

VERSION = 1
_APPLICATION = b"frzc"
_PAGE = 4096
_SCHEMA = f"""BEGIN IMMEDIATE; PRAGMA application_id = {int.from_bytes(_APPLICATION, "big")};
CREATE TABLE IF NOT EXISTS
    entries (key BLOB UNIQUE, owner INTEGER, writer INTEGER, crc INTEGER, data BLOB);
CREATE INDEX IF NOT EXISTS by_owner ON entries (owner); PRAGMA user_version = {VERSION}; COMMIT"""
#: The pages that an empty cache takes.
MIN_BYTES = 4 * _PAGE
#: One for all stores, because closing a file ends all the locks that the process has on it.
_LOCK = threading.RLock()


class Store:
    """A map from keys to bytes that takes at most `max_bytes`. With no `path`, it is in memory."""

    def __init__(self, path: str | None, max_bytes: int) -> None:
        import sqlite3  # some builds of Python lack it

        self._sqlite = sqlite3
        self._path = path
        #: The id of the process that opened the connection.
        self._process = 0
        self.max_bytes = max_bytes
        # In memory, SQLite keeps some bytes of its own beside each page.
        bytes_per_page = _PAGE if path else _PAGE * 9 // 8
        self._pages = min(max_bytes // bytes_per_page, 2**31 - 1)
        try:
            with _LOCK:
                self._connect()
        except (OSError, sqlite3.Error) as error:
            raise FreezableError(
                f"Cannot open {path!r} as a cache: {error}. Give the path of a file in a folder "
                "that exists and has room. If it is a damaged cache, delete it."
            ) from error

    def _connect(self) -> None:
        """Open the database, and create its table if it is new."""
        if self._path:
            _check_header(self._path)
        db = self._sqlite.connect(
            self._path or ":memory:", timeout=5, isolation_level=None, check_same_thread=False
        )
        self._db = db
        self.close = weakref.finalize(self, db.close)
        self._process = os.getpid()
        # The journal undoes what a killed writer leaves. After a power cut, the CRCs tell.
        for setting in (f"page_size = {_PAGE}", "synchronous = OFF", "secure_delete = OFF"):
            db.execute(f"PRAGMA {setting}")
        if not db.execute("PRAGMA user_version").fetchone()[0]:  # a new database has version 0
            db.executescript(_SCHEMA)
        db.execute(f"PRAGMA max_page_count = {self._pages}")
        db.execute("PRAGMA busy_timeout = 1000")  # from now on, computing is better than waiting

    @contextlib.contextmanager
    def _transaction(self, kind: str) -> Iterator[Any]:
        """An SQLite transaction of this kind. Any failure becomes a reason to bypass the cache."""
        try:
            with _LOCK:
                if self._path and self._process != os.getpid():  # this is a forked process
                    self._connect()
                with self._db:
                    self._db.execute(f"BEGIN {kind}")
                    yield self._db
        except (OSError, OverflowError, FreezableError, self._sqlite.Error) as error:
            if "is full" in str(error):
                raise _Full("it is full") from error
            if "is locked" in str(error):
                raise Bypass("its file is busy") from error
            raise Obstacle(STORE_FAILS.format(str(error), self._path or "memory")) from error

    def size(self) -> int:
        """The bytes that the database takes, or 0 if it cannot be read."""
        with contextlib.suppress(Bypass), self._transaction("DEFERRED") as db:
            return _PAGE * int(db.execute("PRAGMA page_count").fetchone()[0])
        return 0

    def read(self, keys: list[bytes]) -> dict[int, bytes]:
        """The entries that exist and are not damaged, by the position of their key."""
        with self._transaction("DEFERRED") as db:
            return _read(db, keys)

    def write(self, owner: bytes, entries: dict[bytes, bytes], *, keep: bool = False) -> None:
        """Store all the entries, or none if they cannot be made to fit.

        `owner` is the hash of the module's weights and attributes. Entries of other owners are
        deleted to make room. With `keep`, the new entries are never deleted, and nothing is stored
        if one of their keys is there already.
        """
        if not entries:
            return
        number = 0 if keep else _number(owner)
        rows = [(key, number, _crc(key, data), data) for key, data in entries.items()]
        while True:  # `_Full` skips the first `return`, so make room and try again
            with contextlib.suppress(_Full), self._transaction("IMMEDIATE") as db:
                if not (keep and _read(db, list(entries))):
                    db.executemany("REPLACE INTO entries VALUES (?, ?, 0, ?, ?)", rows)
                return
            if not self._make_room(owner, 2 * len(rows)):
                return

    def _make_room(self, owner: bytes, limit: int) -> int:
        """Delete up to `limit` entries of other owners, and return how many there were.

        Only a few go at a time, since a transaction keeps a copy of what it changes.
        """
        # Owner 0 has the entries written with `keep`, which are never deleted.
        others = "owner > 0 AND owner < :own OR owner > :own"  # `!=` would read the whole index
        chosen = f"SELECT rowid FROM entries WHERE {others} LIMIT {limit}"
        with self._transaction("IMMEDIATE") as db:
            query = f"DELETE FROM entries WHERE rowid IN ({chosen})"
            return int(db.execute(query, {"own": _number(owner)}).rowcount)


class _Full(Bypass):
    """The limit is reached, or the disk is full."""


def _read(db: Any, keys: list[bytes]) -> dict[int, bytes]:
    """As `Store.read`, inside a transaction."""
    found = {}
    for i, key in enumerate(keys):
        row = db.execute("SELECT crc, data FROM entries WHERE key = ?", [key]).fetchone()
        if row is not None:
            crc, data = row
            if crc == _crc(key, data):
                found[i] = data
    return found


def _check_header(path: str) -> None:
    """Raise unless the file is missing, empty, or a cache of a version that we can read.

    SQLite might write to another program's database as it opens it, so we read the header by hand.
    """
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        header = file.read(100)
        is_cache = header.startswith(b"SQLite format 3\0") and header[68:72] == _APPLICATION
        if header and not is_cache:
            raise FreezableError(f"{path!r} is not a cache, and is left alone. Give another path.")
        user_version = int.from_bytes(header[60:64], "big")
        check_version(f"{path!r} was written", user_version, VERSION)


def _number(owner: bytes) -> int:
    """The start of an owner's hash, short enough for SQLite's signed 64-bit integers."""
    return int.from_bytes(owner[:7], "big")


def _crc(key: bytes, data: object) -> int:
    """The CRC-32 of an entry, or -1 if damage has left something other than bytes in it."""
    return zlib.crc32(data, zlib.crc32(key)) if isinstance(data, bytes) else -1
