"""The entries of a cache, in an SQLite database in memory or in a file.

The format: `application_id` is the bytes "frzc", `user_version` is `VERSION`, and the one table has
a row for each sample. `key` is a SHA-256 hash. `owner` comes from the hash of the module that made
the entry, and `writer` is not used. `data` is the bytes of the sample's output tensors, one after
another, and `crc` is the CRC-32 of `key` and `data`. A row whose owner is 0 is a *kept sample*:
one input, as `torch.save` writes a list of tensors, which the cache runs to identify the module.
"""

import contextlib
import os
import threading
import weakref
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..._errors import FreezableError, check_version
from .reasons import STORE_FAILS, Bypass, BypassWithWarning

VERSION = 1
_APPLICATION = b"frzc"
_PAGE_BYTES = 4096
_SCHEMA = f"""BEGIN IMMEDIATE; PRAGMA application_id = {int.from_bytes(_APPLICATION, "big")};
CREATE TABLE IF NOT EXISTS
    entries (key BLOB UNIQUE, owner INTEGER, writer INTEGER, crc INTEGER, data BLOB);
CREATE INDEX IF NOT EXISTS by_owner ON entries (owner); PRAGMA user_version = {VERSION}; COMMIT"""
#: An empty cache takes four pages.
MIN_BYTES = 4 * _PAGE_BYTES
#: The most pages that a database is allowed, which is the largest signed 32-bit integer.
_MAX_PAGES = 2**31 - 1
#: The owner of the kept samples, which are never deleted.
_KEPT_SAMPLE_OWNER = 0
# Where SQLite's file header has these fields.
_HEADER_BYTES = 100
_USER_VERSION_FIELD = slice(60, 64)
_APPLICATION_FIELD = slice(68, 72)
#: All stores share this lock, because closing a file ends all the file locks that the process has
#: on that file.
_LOCK = threading.RLock()


class _Row(NamedTuple):
    key: bytes
    owner: int
    crc: int
    data: bytes


class Store:
    """A map from keys to bytes that takes at most `max_bytes`. With no `path`, it is in memory."""

    def __init__(self, path: str | None, max_bytes: int) -> None:
        import sqlite3  # some builds of Python lack it

        self._sqlite = sqlite3
        self._path = path
        #: The id of the process that opened the connection.
        self._connected_pid = 0
        self.max_bytes = max_bytes
        # In memory, SQLite keeps some bytes of its own beside each page.
        bytes_per_page = _PAGE_BYTES if path else _PAGE_BYTES * 9 // 8
        self._max_pages = min(max_bytes // bytes_per_page, _MAX_PAGES)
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
        self._close_connection = weakref.finalize(self, db.close)
        self._connected_pid = os.getpid()
        # With `synchronous` off, writes do not wait for the disk. That is safe, since SQLite's
        # journal undoes the half-done write of a killed process, and the CRCs reveal any entry that
        # a power cut has damaged. With `secure_delete` off, SQLite does not zero deleted entries.
        for setting in (f"page_size = {_PAGE_BYTES}", "synchronous = OFF", "secure_delete = OFF"):
            db.execute(f"PRAGMA {setting}")
        if not db.execute("PRAGMA user_version").fetchone()[0]:  # a new database has version 0
            db.executescript(_SCHEMA)
        db.execute(f"PRAGMA max_page_count = {self._max_pages}")
        # Opening may wait five seconds for a file that another process has locked. Later reads and
        # writes wait only one second, since the module can compute its output without the cache.
        db.execute("PRAGMA busy_timeout = 1000")

    def close(self) -> None:
        self._close_connection()

    @contextlib.contextmanager
    def _transaction(self, kind: str) -> Iterator[Any]:
        """Yield the connection, under the lock and inside an SQLite transaction.

        `kind` is "DEFERRED" for reading, or "IMMEDIATE" for writing. An error of the database or
        its file is raised as a `Bypass`, which tells the caller to do without the cache.
        """
        try:
            with _LOCK:
                # A forked process must not use its parent's connection to a file.
                if self._path and self._connected_pid != os.getpid():
                    self._connect()
                with self._db:
                    self._db.execute(f"BEGIN {kind}")
                    yield self._db
        # sqlite3 raises `OverflowError` for an entry of 2 GiB or more. `_connect` raises
        # `FreezableError` if the file is no longer a cache that we can read.
        except (OSError, OverflowError, FreezableError, self._sqlite.Error) as error:
            if "is full" in str(error):
                raise _StoreIsFull("it is full") from error
            if "is locked" in str(error):
                raise Bypass("its file is busy") from error
            raise BypassWithWarning(
                STORE_FAILS.format(str(error), self._path or "memory")
            ) from error

    def size(self) -> int:
        """The bytes that the database takes, or 0 if it cannot be read."""
        with contextlib.suppress(Bypass), self._transaction("DEFERRED") as db:
            return _PAGE_BYTES * int(db.execute("PRAGMA page_count").fetchone()[0])
        return 0

    def read(self, keys: list[bytes]) -> dict[int, bytes]:
        """The entries that exist and are not damaged, by the position of their key."""
        with self._transaction("DEFERRED") as db:
            return _read(db, keys)

    def read_one(self, key: bytes) -> bytes | None:
        """The entry with this key, or None if it is missing or damaged."""
        return self.read([key]).get(0)

    def write(self, module_hash: bytes, entries: dict[bytes, bytes]) -> None:
        """Store all the entries, or none if they cannot be made to fit.

        `module_hash` is the hash of the weights and attributes that computed the entries. Entries
        with another module hash are deleted to make room.
        """
        if not entries:
            return
        owner = _owner_for(module_hash)
        rows = [_Row(key, owner, _crc(key, data), data) for key, data in entries.items()]
        self._insert_making_room(module_hash, rows, overwrite=True)

    def write_kept_sample(self, module_hash: bytes, key: bytes, data: bytes) -> None:
        """Store a kept sample if it can be made to fit, unless the key has a kept sample already.

        A kept sample is never deleted. Entries with another module hash are deleted to make room.
        """
        row = _Row(key, _KEPT_SAMPLE_OWNER, _crc(key, data), data)
        self._insert_making_room(module_hash, [row], overwrite=False)

    def _insert_making_room(self, module_hash: bytes, rows: list[_Row], *, overwrite: bool) -> None:
        """Insert the rows, deleting entries with another module hash until the rows fit.

        If no such entry is left and the rows still do not fit, nothing is inserted.
        """
        while not self._try_insert(rows, overwrite=overwrite):
            # Twice as many entries is only a guess. If it frees too little, the loop deletes more.
            deleted_count = self._make_room(module_hash, limit=2 * len(rows))
            if deleted_count == 0:
                return

    def _try_insert(self, rows: list[_Row], *, overwrite: bool) -> bool:
        """Insert all the rows or none, and return False if there was no room.

        Without `overwrite`, none is inserted if one of their keys has an undamaged entry.
        """
        try:
            with self._transaction("IMMEDIATE") as db:
                if overwrite or not _read(db, [row.key for row in rows]):
                    # The 0 is for the unused column `writer`.
                    db.executemany("REPLACE INTO entries VALUES (?, ?, 0, ?, ?)", rows)
        except _StoreIsFull:
            return False
        return True

    def _make_room(self, module_hash: bytes, limit: int) -> int:
        """Delete up to `limit` entries that other weights computed, and return how many went.

        The limit keeps the transaction small, since a transaction keeps a copy of what it changes.
        """
        # This matches every owner except the kept samples and `module_hash`. It is written as two
        # ranges, because with `!=` SQLite would read the whole index.
        is_other = f"owner > {_KEPT_SAMPLE_OWNER} AND owner < :own OR owner > :own"
        chosen = f"SELECT rowid FROM entries WHERE {is_other} LIMIT {limit}"
        with self._transaction("IMMEDIATE") as db:
            query = f"DELETE FROM entries WHERE rowid IN ({chosen})"
            return int(db.execute(query, {"own": _owner_for(module_hash)}).rowcount)


class _StoreIsFull(Bypass):
    """The limit is reached, or the disk is full."""


def _read(db: Any, keys: list[bytes]) -> dict[int, bytes]:
    """The undamaged entries, by the position of their key. The caller has begun a transaction."""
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
        header = file.read(_HEADER_BYTES)
        is_sqlite = header.startswith(b"SQLite format 3\0")
        is_cache = is_sqlite and header[_APPLICATION_FIELD] == _APPLICATION
        if header and not is_cache:
            raise FreezableError(f"{path!r} is not a cache, and is left alone. Give another path.")
        user_version = int.from_bytes(header[_USER_VERSION_FIELD], "big")
        check_version(f"{path!r} was written", user_version, VERSION)


def _owner_for(module_hash: bytes) -> int:
    """The column `owner`: the start of the hash, short enough for a signed 64-bit integer."""
    return int.from_bytes(module_hash[:7], "big")


def _crc(key: bytes, data: object) -> int:
    """The CRC-32 of an entry, or -1 if damage has left something other than bytes in it."""
    return zlib.crc32(data, zlib.crc32(key)) if isinstance(data, bytes) else -1
