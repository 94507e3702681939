"""The entries of a cache, in an SQLite database in memory or in a file.

The format: `application_id` is the bytes "frzc", `user_version` is `VERSION`, and the one table has
a row for each sample. `key` is a SHA-256 hash. `owner` comes from the hash of the module that made
the entry, and `writer` is a random number for each call of `cache_outputs`. `data` is the bytes of
the sample's output tensors, one after another, and `crc` is the CRC-32 of `key` and `data`.
"""

import contextlib
import os
import threading
import weakref
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .._errors import FreezableError, check_version
from ._batches import Uncacheable

VERSION = 1
_APPLICATION, _PAGE = b"frzc", 4096
_SCHEMA = (
    f"PRAGMA application_id = {int.from_bytes(_APPLICATION, 'big')}",
    f"PRAGMA user_version = {VERSION}",
    "CREATE TABLE entries (key BLOB UNIQUE, owner INTEGER, writer INTEGER, crc INTEGER, data BLOB)",
    "CREATE INDEX by_owner ON entries (owner)",
)
#: The pages that an empty cache takes.
MIN_BYTES = 4 * _PAGE
#: One for all stores, because closing a file ends all the locks that the process has on it.
_LOCK = threading.RLock()


class Entry(NamedTuple):
    writer: int
    data: bytes


class Store:
    def __init__(self, path: str | None, max_bytes: int) -> None:
        import sqlite3  # some builds of Python lack it

        self._sqlite, self._path, self._process = sqlite3, path, 0
        # In memory, SQLite keeps some bytes of its own beside each page.
        self._pages = min(max_bytes // (_PAGE if path else _PAGE * 9 // 8), 2**31 - 1)
        #: What went wrong in reading or writing. Trying again could mean a wait in every call.
        self._troubles: dict[str, str] = {}
        self.writer = int.from_bytes(os.urandom(7), "big")
        try:
            with _LOCK:
                self._connect()
        except (OSError, sqlite3.Error) as error:
            raise FreezableError(
                f"Cannot open {path!r} as a cache: {error}. Give the path of a file in a folder "
                "that exists and has room. If it is a damaged cache, delete it."
            ) from error

    def _connect(self) -> None:
        if self._path:
            _check_header(self._path)
        self._db = db = self._sqlite.connect(
            self._path or ":memory:", timeout=5, isolation_level=None, check_same_thread=False
        )
        self.close, self._process = weakref.finalize(self, db.close), os.getpid()
        # The journal undoes what a killed writer leaves. After a power cut, the CRCs tell.
        for setting in (f"page_size = {_PAGE}", "synchronous = OFF", "secure_delete = OFF"):
            db.execute(f"PRAGMA {setting}")
        if not db.execute("PRAGMA user_version").fetchone()[0]:
            with db:
                db.execute("BEGIN IMMEDIATE")
                is_first = not db.execute("PRAGMA user_version").fetchone()[0]
                for statement in _SCHEMA if is_first else ():
                    db.execute(statement)
        db.execute(f"PRAGMA max_page_count = {self._pages}")

    @contextlib.contextmanager
    def _transaction(self, kind: str) -> Iterator[Any]:
        """Raises `Uncacheable` for any trouble with the database."""
        if kind in self._troubles:
            raise Uncacheable(self._troubles[kind])
        try:
            with _LOCK:
                if self._path and self._process != os.getpid():  # this is a forked process
                    self._connect()
                with self._db:
                    self._db.execute(f"BEGIN {kind}")
                    yield self._db
        except (OSError, OverflowError, FreezableError, self._sqlite.Error) as error:
            trouble = (
                f"SQLite reports {str(error)!r} for {self._path or 'the cache in memory'}. See "
                "that it has room and that no other program locks it. Delete a damaged file"
            )
            if "is full" in str(error):
                raise _Full(trouble) from error
            raise Uncacheable(self._troubles.setdefault(kind, trouble)) from error

    def read(self, keys: list[bytes]) -> dict[int, Entry]:
        """The sound entries, by the position of their key."""
        query = "SELECT writer, crc, data FROM entries WHERE key = ?"
        with self._transaction("DEFERRED") as db:
            rows = [db.execute(query, [key]).fetchone() for key in keys]
        sound = [i for i, row in enumerate(rows) if row and row[1] == _crc(keys[i], row[2])]
        return {i: Entry(rows[i][0], rows[i][2]) for i in sound}

    def write(self, owner: bytes, entries: Mapping[bytes, bytes]) -> bool:
        """Store all or none, and say which. Only the entries of other owners make room."""
        rows = [(k, _number(owner), self.writer, _crc(k, v), v) for k, v in entries.items()]
        while True:
            try:
                with self._transaction("IMMEDIATE") as db:
                    db.executemany("REPLACE INTO entries VALUES (?, ?, ?, ?, ?)", rows)
                return True
            except _Full:
                # SQLite would read the whole index for `!=`.
                if not self._delete("owner < ?1 OR owner > ?1", owner, 2 * len(rows)):
                    return False

    def drop(self, owner: bytes) -> None:
        while self._delete("owner = ?1", owner, 256):
            pass

    def _delete(self, condition: str, owner: bytes, limit: int) -> int:
        """A few at a time, since a transaction keeps a copy of what it changes."""
        chosen = f"SELECT rowid FROM entries WHERE {condition} LIMIT {limit}"
        with self._transaction("IMMEDIATE") as db:
            query = f"DELETE FROM entries WHERE rowid IN ({chosen})"
            return int(db.execute(query, [_number(owner)]).rowcount)


class _Full(Uncacheable):
    """The limit is reached, or the disk is full."""


def _check_header(path: str) -> None:
    """SQLite might write to another program's database as it opens it, so it is not asked."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        header = file.read(100)
        if header and (header[:16], header[68:72]) != (b"SQLite format 3\0", _APPLICATION):
            raise FreezableError(
                f"{path!r} is not a cache that cache_outputs has made, so it is left as it is. "
                "Give another path."
            )
        check_version(f"{path!r} was written", int.from_bytes(header[60:64], "big"), VERSION)


def _number(owner: bytes) -> int:
    return int.from_bytes(owner[:7], "big")


def _crc(key: bytes, data: object) -> int:
    return zlib.crc32(data, zlib.crc32(key)) if isinstance(data, bytes) else -1
