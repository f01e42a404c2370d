"""A record inside a Flower message, and what a deployed grid knows beyond Flower's own."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol, runtime_checkable

from flwr.app import ConfigRecord, RecordDict

from fedsift.values import Credential

PIECE = 2**16
"""Flower drops an upload if no whole record comes for 180 s, and heartbeats queue behind one."""
MOST_PIECES = 512
"""Each piece costs a request."""


def wrap(blob: bytes) -> RecordDict:
    """A message's content: the blob, in pieces that a slow link can carry."""
    size = max(PIECE, math.ceil(len(blob) / MOST_PIECES))
    content = RecordDict()
    for index, start in enumerate(range(0, max(len(blob), 1), size)):
        content[_name(index)] = ConfigRecord({"record": blob[start : start + size]})
    return content


def unwrap(content: RecordDict) -> bytes:
    """The blob in a message. Raises ValueError if it holds anything else."""
    pieces = []
    for index in range(max(len(content), 1)):
        record = content.config_records.get(_name(index))
        piece = record.get("record") if record and len(record) == 1 else None
        if not isinstance(piece, bytes):
            raise ValueError("the message is not a fedsift record")
        pieces.append(piece)
    return b"".join(pieces)


def _name(piece: int) -> str:
    return f"fedsift {piece}" if piece else "fedsift"


Erased = tuple[str, str]
"""A site's name, and when its erasure was asked for."""


class Roll(NamedTuple):
    """Who may take part, and who no longer may."""

    sites: frozenset[str] = frozenset()
    revoked: frozenset[str] = frozenset()
    erasures: tuple[Erased, ...] = ()
    credentials: Mapping[str, Credential] = {}
    """With which sites check each other in a secure sum."""
    doubts: Mapping[str, str] = {}
    """About the sites whose bundle may be on two devices."""
    secret: bytes = b""
    """The coordinator's, which outlives its output folder."""

    def forgotten(self, erasures: Iterable[Erased]) -> list[Erased]:
        """Those of these erasures that came after all that the roll knows of their site."""
        latest = dict(sorted(self.erasures))
        return sorted({(name, time) for name, time in erasures if time > latest.get(name, "")})

    def remembering(self, erasures: Iterable[Erased]) -> "Roll":
        """The roll with these erasures too, as it would be had no backup been restored."""
        forgotten = self.forgotten(erasures)
        names = {name for name, _ in forgotten}
        return self._replace(
            sites=self.sites - names,
            revoked=self.revoked | names,
            erasures=(*self.erasures, *forgotten),
        )


@runtime_checkable
class Deployed(Protocol):
    """The grid of `fedsift serve`."""

    roll: Roll
    remembered: tuple[Erased, ...]
    """Erasures that the federation knows of. The grid mends a roster that lacks them."""

    def abandon(self, message_id: str) -> None:
        """Free a message that is no longer wanted, and whatever has come of its reply."""
