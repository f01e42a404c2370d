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
        for (found,) in self._run("SELECT vector FROM embeddings WHERE key = ?", key):
            whole = isinstance(found, bytes) and len(found) == 4 * width
            if whole and np.isfinite(vector := np.frombuffer(found, "<f4")).all():
                return vector
        return None

    def put(self, vectors: Mapping[bytes, Array]) -> None:
        for key, vector in vectors.items():
            self._run("INSERT OR REPLACE INTO embeddings VALUES (?, ?)", key, vector.tobytes())
        self._commit()

    def trim(self, in_use: int) -> None:
        """The file keeps its size, and reuses the room."""
        pages, free, size = (
            self._run(f"PRAGMA {name}")[0][0]
            for name in ("page_count", "freelist_count", "page_size")
        )
        used, most = (pages - free) * size, max(MOST_BYTES, 4 * in_use)
        if used > most:
            count = self._run("SELECT count(*) FROM embeddings")[0][0]
            oldest = "SELECT rowid FROM embeddings ORDER BY rowid LIMIT ?"
            surplus = round(count * (1 - 0.75 * most / used))
            self._run(f"DELETE FROM embeddings WHERE rowid IN ({oldest})", surplus)
            self._commit()

    def _commit(self) -> None:
        if self._database and self._database.in_transaction:
            self._run("COMMIT")

    def _run(self, statement: str, *values: object) -> list[Any]:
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
