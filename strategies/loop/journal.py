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
from fedsift.protocol import Collect, Content, Offer, Request, Uploads
from fedsift.report.tracker import Tracker
from strategies.loop.state import State, Traffic

log = logging.getLogger("fedsift")
_LEDGER_HEADER = ("round", "site", "modality", "purpose", "bytes_up", "bytes_down")


class Journal:
    def __init__(self, out: Path, tracker: Tracker) -> None:
        self.out, self.tracker = out, tracker
        self.traffic: dict[str, Traffic] = {}
        self.troubles: list[dict[str, str]] = []
        self._checkpoint = out / "checkpoint"
        self._rows: dict[tuple[str, str, str], list[int]] = defaultdict(lambda: [0, 0])
        self._this_round: Counter[tuple[str, int]] = Counter()
        self._load: Counter[str] = Counter()
        self._clocks = (time.monotonic(), time.process_time())

    @contextmanager
    def open(self, resume: bool) -> Iterator[State | None]:
        """Hold the folder, and give the state to go on from."""
        with files.locked(self.out, "is in use by a run. Stop it, or choose another."):
            state = None
            if (self.out / "comparison.json").exists():
                raise UserError(f"{self.out} holds a comparison. Choose another --out.")
            if (self.out / "charter").exists():
                raise UserError(f"{self.out} holds a standing federation. Add --standing.")
            if resume and self._checkpoint.exists():
                state = files.load(self._checkpoint, State)
                self.traffic = state.traffic
                self._rows |= {row[:3]: [*row[3:]] for row in state.ledger}
            elif self._checkpoint.exists() or (self.out / "summary.json").exists():
                remedy = (
                    "Add --resume to go on with it, or" if not resume else "It has no checkpoint:"
                )
                raise UserError(f"{self.out} already holds a run. {remedy} choose another --out.")
            yield state

    def book(self, site: str, content: Content, size: int) -> None:
        """Enter one message in the ledger."""
        side = int(isinstance(content, Request))
        payloads = list(content.payloads())
        rest = size - sum(length for *_, length in payloads)
        for purpose, modality, length in [*payloads, (content.purpose, "", rest)]:
            self._rows[site, modality, purpose][side] += length
        if isinstance(content, Offer | Collect | Uploads):
            self._this_round[site, side] += size
        self._load[site] += size
        traffic = self.traffic.setdefault(site, Traffic())
        traffic.up += size * (1 - side)
        traffic.down += size * side

    def this_round(self, site: str) -> tuple[int, int]:
        return self._this_round[site, 0], self._this_round[site, 1]

    def trouble(self, site: str, kind: str, cause: str) -> None:
        """Report a dropout or a refusal."""
        entry = {"site": site, "kind": kind, "cause": cause}
        if entry not in self.troubles[-100:]:
            log.warning("Site %r %s: %s.", site, kind, cause)
            self.troubles.append(entry)

    def write(self, state: State, round: int, entry: dict[str, Any]) -> dict[str, int]:
        """Append a round to the ledger and the history, in place of any that was not committed."""
        clocks = (time.monotonic(), time.process_time())
        entry = {
            "format": files.FORMAT,
            "round": round,
            "bytes_up": sum(traffic.up for traffic in self.traffic.values()),
            "bytes_down": sum(traffic.down for traffic in self.traffic.values()),
            "busiest_site_bytes": max(self._load.values(), default=0),
            "seconds": clocks[0] - self._clocks[0],
            "cpu_seconds": clocks[1] - self._clocks[1],
            **entry,
            "troubles": sorted(self.troubles, key=lambda trouble: trouble["site"]),
        }
        rows = [(round, *key, *sizes) for key, sizes in sorted(self._rows.items()) if any(sizes)]
        header = [] if state.journal else [_LEDGER_HEADER]
        texts = {
            "ledger.csv": files.csv_text([*header, *rows]),
            "history.jsonl": json.dumps(entry) + "\n",
        }
        lengths = {}
        for name, text in texts.items():
            with (self.out / name).open("ab") as file:
                file.truncate(min(state.journal.get(name, 0), file.tell()))
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
                lengths[name] = os.fstat(file.fileno()).st_size
        if "close" not in entry:
            self.tracker.report(state.run, round, entry)
        self._rows.clear()
        self._this_round.clear()
        self._load.clear()
        self.troubles, self._clocks = [], clocks
        return lengths

    def commit(self, state: State, entry: dict[str, Any]) -> None:
        state.journal, state.traffic = self.write(state, state.round, entry), self.traffic
        for member in state.members.values():
            member.committed = member.generation
        files.save(self._checkpoint, state)

    def save(self, state: State) -> None:
        """A checkpoint within a round."""
        state.traffic = self.traffic
        state.ledger = [(*key, up, down) for key, (up, down) in self._rows.items()]
        files.save(self._checkpoint, state)
