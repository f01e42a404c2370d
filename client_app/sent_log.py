"""A site's own record of all that it sent."""

import hashlib
import json
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from fedsift.common import files
from fedsift.common.records import Record
from fedsift.protocol import Reply, Request, Summand


class SentLog:
    def __init__(self, path: Path, start: int = 0) -> None:
        self._path = path
        self.start = start
        """The byte from which entries count."""

    def end(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0

    def spent(self) -> tuple[int, int]:
        """The bytes sent, and those received."""
        entries = self._entries()
        sent = sum(entry["bytes_up"] for entry in entries)
        received = sum(entry["bytes_down"] for entry in entries)
        return sent, received

    def sent_in(self, round: int | None) -> int:
        """The bytes sent in a round. One that a restarted coordinator plays again starts anew."""
        latest = takewhile(lambda entry: entry["round"] == round, reversed(self._entries()))
        return sum(entry["bytes_up"] for entry in latest)

    def record(
        self, request: Request, received: int, reply: Reply, packed: bytes, round: int | None
    ) -> None:
        entry = {
            "format": files.FORMAT,
            "time": files.now(),
            "round": round,
            "request": type(request).__name__,
            "bytes_down": received,
            "reply": type(reply).__name__,
            "bytes_up": len(packed),
            "payloads": list(reply.payloads()),
            "sha256": hashlib.sha256(packed).hexdigest(),
        }
        if isinstance(reply, Summand):
            entry["statistic"] = reply.statistic
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with files.naming(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")

    def keep(self, reply: Reply, packed: bytes) -> None:
        """Write a reply's contents as JSON, under the hash that the log gives."""
        content = {"reply": type(reply).__name__, "contents": reply}
        name = f"{hashlib.sha256(packed).hexdigest()}.json"
        files.write(self._path.with_suffix("") / name, json.dumps(content, default=_plain) + "\n")

    def _entries(self) -> list[dict[str, Any]]:
        entries = []
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self.start)
            for line in file:
                with suppress(ValueError):  # a full disk cut it short, and that reply never left
                    entries.append(json.loads(line[line.rfind(b'{"format"') :]))
        return entries


def _plain(value: Any) -> object:
    if isinstance(value, bytes):
        return value.hex()
    return dict(value) if isinstance(value, Record) else value.tolist()
