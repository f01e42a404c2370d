"""What a site keeps on disk, so that it can restart between any two messages.

STORE/model/                       the last finished model, or else the first enrolment's
STORE/results.json, report.html    how that model scores
STORE/previous/ and the like       see `installed`
STORE/samples/                     what a program has added through `fedsift.Site`
STORE/held/ID, approved/ID         studies that wait for the owner, and those agreed to
STORE/privacy.json                 the privacy spent, over all runs
STORE/released-*                   the rows behind the last few runs' sums, as hashes
STORE/runs/RUN/sent.jsonl, sent/   everything that was sent, and perhaps its contents
STORE/runs/RUN/agreement, schema, received, enrolment    what the coordinator has said
STORE/runs/RUN/generation-N        encoders and the recipe's state after the site's N-th step
STORE/runs/RUN/visit, erasures     where the site stands in a standing federation
STORE/runs/RUN/spent, released     how many numbers have left, and in visits of which rows
STORE/runs/RUN/exact-*, noised-*   its part of each statistic, without and with noise
STORE/runs/RUN/sum-*               its seeds and answers in secure sums
"""

import logging
import shutil
from pathlib import Path
from typing import TypeVar

from fedsift.common import files
from fedsift.common.records import Record
from fedsift.models.model import Model
from fedsift.storage import installed, records
from fedsift.storage.migrations import stores
from fedsift.storage.models import save_model
from fedsift.storage.site import Generation

log = logging.getLogger("fedsift")
R = TypeVar("R", bound=Record)

RUNS_KEPT = 3
"""Of earlier runs, only the log stays. If one is resumed, the site is enrolled again."""


class NoStoreError(Exception):
    """The coordinator speaks of a state that this store does not have."""


class Store:
    """One run's part of a store. A record's file is named after its class, unless it is given."""

    def __init__(self, root: Path, run: str) -> None:
        self.root, self.run = root, run
        self.folder = root / "runs" / run
        files.keep_private(root)
        stores.upgrade(root)

    def save(self, record: Record, name: str = "") -> None:
        records.save(self._path(type(record), name), record)

    def load(self, kind: type[R], name: str = "") -> R:
        record = self.find(kind, name)
        if record is None:
            raise NoStoreError
        return record

    def find(self, kind: type[R], name: str = "") -> R | None:
        path = self._path(kind, name)
        if not path.exists():
            return None
        try:
            return records.load(path, kind)
        except files.DamagedError:
            log.warning("%s is damaged. The site drops its state of this run, and rejoins.", path)
            _clear(self.folder)
            return None

    def drop(self, pattern: str) -> None:
        for path in self.folder.glob(pattern):
            path.unlink()

    def generation(self, number: int) -> Generation:
        return self.load(Generation, f"generation-{number}")

    def save_generation(self, number: int, generation: Generation, oldest_kept: int) -> None:
        self.save(generation, f"generation-{number}")
        for path in self.folder.glob("generation-*"):
            if int(path.name.rpartition("-")[2]) < oldest_kept:
                path.unlink()

    def save_unfinished(self, model: Model) -> None:
        """Keep an enrolment's model. An earlier run's is replaced only by a finished one."""
        if (self.root / "model").exists():
            save_model(model, self.folder / "model")
        else:
            installed.install_first(model, self.root)

    def prune(self) -> None:
        """Drop the state of old runs, and this one's model from its enrolment."""
        shutil.rmtree(self.folder / "model", ignore_errors=True)
        others = {path.parent for path in self.root.glob("runs/*/agreement")} - {self.folder}
        newest_first = sorted(others, key=_last_reply, reverse=True)
        for folder in newest_first[RUNS_KEPT - 1 :]:
            _clear(folder)

    def _path(self, kind: type[Record], name: str) -> Path:
        return self.folder / (name or kind.__name__.lower())


def _last_reply(folder: Path) -> float:
    """When the site last answered in a run. A migration changes the folder's own time."""
    sent_log = folder / "sent.jsonl"
    return sent_log.stat().st_mtime if sent_log.exists() else 0.0


def _clear(folder: Path) -> None:
    """Delete all of a run but its log."""
    shutil.rmtree(folder / "model", ignore_errors=True)
    for path in folder.iterdir():
        if path.name not in ("sent.jsonl", "sent"):
            path.unlink()
