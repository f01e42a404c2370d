"""Embeddings on disk, by a hash of what they were made from. Nothing is lost if it is deleted."""

import logging
import os
import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from fedsift.common.records import Array

log = logging.getLogger("fedsift")
MOST_BYTES = 2**30
"""Past this the oldest entries go, unless four times the modality in hand is more."""
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Cache:
    """Vectors by key in an SQLite file. Use it in a `with` block."""

    def __enter__(self) -> Self:
        base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = Path(os.environ.get("FEDSIFT_CACHE") or base / "fedsift")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._path = folder / "embeddings-1.sqlite"
        self._database: sqlite3.Connection | None = None
        return self

    def __exit__(self, *_: object) -> None:
        if self._database:
            self._database.close()

    def get(self, key: bytes, width: int) -> Array | None:
        """Look up a vector. A damaged entry counts as absent."""
        rows = self._run("SELECT vector FROM embeddings WHERE key = ?", key)
        blob = rows[0][0] if rows else None
        if not isinstance(blob, bytes) or len(blob) != 4 * width:
            return None
        vector = np.frombuffer(blob, "<f4")
        return vector if np.isfinite(vector).all() else None

    def put(self, vectors: Mapping[bytes, Array]) -> None:
        for key, vector in vectors.items():
            self._run("INSERT OR REPLACE INTO embeddings VALUES (?, ?)", key, vector.tobytes())
        self._commit()

    def trim(self, in_use: int) -> None:
        """Drop the oldest entries if the cache is too big. The file reuses their room."""
        pages = self._scalar("PRAGMA page_count") - self._scalar("PRAGMA freelist_count")
        used = pages * self._scalar("PRAGMA page_size")
        limit = max(MOST_BYTES, 4 * in_use)
        if used > limit:
            count = self._scalar("SELECT count(*) FROM embeddings")
            oldest = "SELECT rowid FROM embeddings ORDER BY rowid LIMIT ?"
            surplus = round(count * (1 - 0.75 * limit / used))
            self._run(f"DELETE FROM embeddings WHERE rowid IN ({oldest})", surplus)
            self._commit()

    def _commit(self) -> None:
        if self._database and self._database.in_transaction:
            self._run("COMMIT")

    def _scalar(self, statement: str) -> int:
        return self._run(statement)[0][0]

    def _run(self, statement: str, *values: object) -> list[Any]:
        """Execute a statement. If the file is damaged, start a new one and try again."""
        try:
            if self._database is None:
                self._database = sqlite3.connect(self._path, timeout=60)
                columns = "(key BLOB PRIMARY KEY, vector BLOB)"
                self._database.execute(f"CREATE TABLE IF NOT EXISTS embeddings {columns}")
            return self._database.execute(statement, values).fetchall()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 255 not in _DAMAGED:
                raise OSError(f"The cache {self._path} cannot be used: {error}.") from None
        log.warning("The cache %s is damaged, and is made anew.", self._path)
        self.__exit__()
        self._database = None
        self._path.unlink(missing_ok=True)
        return [] if statement == "COMMIT" else self._run(statement, *values)
