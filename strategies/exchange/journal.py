"""The output folder while a run lasts: ledger, history and checkpoint, committed together."""

import json
import logging
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedsift.common import files
from fedsift.errors import UserError
from fedsift.protocol import Collect, Content, Describe, Description, Offer, Request, Uploads
from fedsift.report.tracker import Tracker
from fedsift.storage import records
from fedsift.storage.checkpoint import Checkpoint, Traffic

log = logging.getLogger("fedsift")

_LEDGER_HEADER = ("round", "site", "modality", "purpose", "bytes_up", "bytes_down")
_UP, _DOWN = 0, 1


class Journal:
    def __init__(self, out: Path, tracker: Tracker) -> None:
        self.out, self.tracker = out, tracker
        self.traffic: dict[str, Traffic] = {}
        self.troubles: list[dict[str, str]] = []
        self._checkpoint = out / "checkpoint"
        # What follows is of the round under way.
        self._ledger: dict[tuple[str, str, str], list[int]] = defaultdict(lambda: [0, 0])
        self._round_bytes: Counter[tuple[str, int]] = Counter()
        """What counts for the budgets per round, by site and direction."""
        self._site_bytes: Counter[str] = Counter()
        self._began = time.monotonic(), time.process_time()

    @contextmanager
    def open(self, resume: bool) -> Iterator[Checkpoint | None]:
        """Hold the folder, and give the state to go on from."""
        out = self.out
        with files.locked(out, "is in use by a run. Stop it, or choose another."):
            if (out / "comparison.json").exists():
                raise UserError(f"{out} holds a comparison. Choose another --out.")
            if (out / "charter").exists():
                raise UserError(f"{out} holds a standing federation. Add --standing.")
            state = None
            if resume and self._checkpoint.exists():
                state = records.load(self._checkpoint, Checkpoint)
                self.traffic = state.traffic
                self._ledger |= {row[:3]: [*row[3:]] for row in state.ledger}
            elif self._checkpoint.exists() or (out / "summary.json").exists():
                remedy = "It has no checkpoint:" if resume else "Add --resume to go on with it, or"
                raise UserError(f"{out} already holds a run. {remedy} choose another --out.")
            yield state

    def book(self, site: str, content: Content, size: int) -> None:
        """Enter one message in the ledger."""
        traffic = self.traffic.setdefault(site, Traffic())
        if isinstance(content, Request):
            direction = _DOWN
            traffic.down += size
        else:
            direction = _UP
            traffic.up += size

        payloads = list(content.payloads())
        rest = size - sum(length for *_, length in payloads)
        for purpose, modality, length in [*payloads, (content.purpose, "", rest)]:
            self._ledger[site, modality, purpose][direction] += length
        if isinstance(content, Offer | Collect | Uploads):
            self._round_bytes[site, direction] += size
        self._site_bytes[site] += size

    def book_meeting(
        self, site: str, request: Describe, down: int, description: Description, up: int
    ) -> None:
        """Enter a site's first description. A later one tells what the ledger has missed."""
        if site not in self.traffic:
            self.book(site, request, down)
            self.book(site, description, up)
            return
        traffic = self.traffic[site]
        sent, received = description.spent
        traffic.unbooked = max(sent + up - traffic.up, 0), max(received + down - traffic.down, 0)

    def spent(self, site: str) -> tuple[int, int]:
        """The bytes, up and down, that count against a site's budget for the run."""
        traffic = self.traffic[site]
        return traffic.up + traffic.unbooked[_UP], traffic.down + traffic.unbooked[_DOWN]

    def spent_in_round(self, site: str) -> tuple[int, int]:
        return self._round_bytes[site, _UP], self._round_bytes[site, _DOWN]

    def total_bytes(self) -> tuple[int, int]:
        sites = self.traffic.values()
        return sum(traffic.up for traffic in sites), sum(traffic.down for traffic in sites)

    def trouble(self, site: str, kind: str, cause: str) -> None:
        """Report a dropout or a refusal."""
        entry = {"site": site, "kind": kind, "cause": cause}
        if entry not in self.troubles[-100:]:
            log.warning("Site %r %s: %s.", site, kind, cause)
            self.troubles.append(entry)

    def latest_troubles(self) -> str:
        """Lines to end an error with."""
        return "".join(
            f"\n  {trouble['site']!r} {trouble['kind']}: {trouble['cause']}"
            for trouble in self.troubles[-5:]
        )

    def write(self, state: Checkpoint, round: int, entry: dict[str, Any]) -> dict[str, int]:
        """Append a round to the ledger and the history, in place of any that was not committed.

        Returns the files' new lengths.
        """
        now = time.monotonic(), time.process_time()
        bytes_up, bytes_down = self.total_bytes()
        entry = {
            "format": files.FORMAT,
            "round": round,
            "bytes_up": bytes_up,
            "bytes_down": bytes_down,
            "busiest_site_bytes": max(self._site_bytes.values(), default=0),
            "seconds": now[0] - self._began[0],
            "cpu_seconds": now[1] - self._began[1],
            **entry,
            "troubles": sorted(self.troubles, key=lambda trouble: trouble["site"]),
        }
        header = [] if state.journal else [_LEDGER_HEADER]
        rows = [(round, *key, *sizes) for key, sizes in sorted(self._ledger.items()) if any(sizes)]
        texts = {
            "ledger.csv": files.csv_text([*header, *rows]),
            "history.jsonl": json.dumps(entry) + "\n",
        }
        lengths = {
            name: _append(self.out / name, state.journal.get(name, 0), text)
            for name, text in texts.items()
        }
        if "close" not in entry:
            self.tracker.report(state.run, round, entry)

        self._ledger.clear()
        self._round_bytes.clear()
        self._site_bytes.clear()
        self.troubles = []
        self._began = now
        return lengths

    def commit(self, state: Checkpoint, entry: dict[str, Any]) -> None:
        """End a round: write it, and then the checkpoint that names it."""
        state.journal = self.write(state, state.round, entry)
        for member in state.members.values():
            member.committed = member.generation
        self.save(state)

    def save(self, state: Checkpoint) -> None:
        state.traffic = self.traffic
        state.ledger = [(*key, up, down) for key, (up, down) in self._ledger.items()]
        records.save(self._checkpoint, state)


def _append(path: Path, committed: int, text: str) -> int:
    """Write after the first `committed` bytes of a file, and return its new length."""
    with path.open("ab") as file:
        file.truncate(min(committed, file.tell()))
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())
        return os.fstat(file.fileno()).st_size
