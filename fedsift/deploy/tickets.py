"""Telling a site that comes back from another device with its key, such as a cloned disk.

A device draws a ticket for each connection, and shows it with the one before. So its connections
form a chain, and two devices with one key make that chain fork.
"""

import secrets
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from fedsift.common import files

_LENGTH = 8
OTHER_STORE = (
    "it last came with another store than the time before. That was restored or replaced, or two"
    " devices share its bundle"
)
SHARED = "two devices share its bundle, and one is turned away. Give each a bundle of its own"


class Tickets:
    """A device's last ticket and its next. Both stay in `STORE/id` until the next is taken."""

    def __init__(self, store: Path) -> None:
        self._path = store / "id"
        kept = self._path.read_bytes() if self._path.exists() else b""
        self._both = (kept + secrets.token_bytes(2 * _LENGTH))[: 2 * _LENGTH]
        files.write(self._path, self._both)

    def __str__(self) -> str:
        return self._both.hex(" ", _LENGTH)

    def taken(self) -> None:
        files.write(self._path, self._both[_LENGTH:])


@dataclass
class Chain:
    """What a coordinator remembers of one key's tickets."""

    latest: str = ""
    left_behind: str = ""
    """The last ticket of the device whose place another has taken."""
    is_shared: bool = False
    has_forked: bool = False

    @property
    def doubt(self) -> str:
        if self.is_shared:
            return SHARED
        return OTHER_STORE if self.has_forked else ""

    def is_continued_by(self, shown: Collection[str]) -> bool:
        return self.latest in shown

    def admits(self, shown: Collection[str]) -> bool:
        """A store that was replaced does not come back. If it does, there are two."""
        has_returned = self.left_behind in shown and not self.is_continued_by(shown)
        self.is_shared |= has_returned
        return not has_returned

    def extend(self, shown: list[str]) -> None:
        self.has_forked = bool(self.latest) and not self.is_continued_by(shown)
        if self.has_forked:
            self.left_behind = self.latest
        self.latest = shown[-1] if shown else ""
