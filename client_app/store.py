"""What a site keeps on disk, so that it can restart between any two messages.

STORE/model/                     the last finished model, or else the first enrolment's
STORE/results.json, report.html  how that model scores
STORE/runs/RUN/sent.jsonl, sent/ everything that was sent, and perhaps its contents
STORE/runs/RUN/terms, sign, enrol    what stays fixed through the run
STORE/runs/RUN/generation-N      encoders and the recipe's state after the site's N-th step
STORE/runs/RUN/visit             where the site stands in a standing federation
STORE/runs/RUN/sum-*, drawn-*, told    its seeds, answers and noise in sums, and their totals
"""

import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from client_app.sent_log import SentLog
from fedsift.common import files
from fedsift.common.records import Finite, Memory, Record
from fedsift.protocol import Describe, Enrol, Sign, Step
from fedsift.values import Privacy, Reading

log = logging.getLogger("fedsift")
R = TypeVar("R", bound=Record)
RUNS_KEPT = 3
"""Of earlier runs, only the log stays. If one is resumed, the site is enrolled again."""


class NoStoreError(Exception):
    """The coordinator speaks of a state that this store does not have."""


class Terms(Record):
    """How the data was read for this run, and a hash of what was found. The hash stays here."""

    reading: Reading
    fingerprint: str
    unlabelled: str | None = None
    """The same for the samples without a label. Format 1 has none."""
    privacy: Privacy | None = None
    study: Describe | None = None
    """What the run said that it would ask for."""

    @classmethod
    def of(cls, study: Describe, fingerprints: tuple[str, str]) -> "Terms":
        own, others = fingerprints
        return cls(
            reading=study.reading,
            fingerprint=own,
            unlabelled=others,
            privacy=study.privacy,
            study=study,
        )


class Visit(Record):
    state: str = ""
    """A hash of the data and the owner's settings. It stays here; the edition stands for it."""
    edition: str = ""
    refitted: str = ""
    finished: str = ""
    model: str = ""
    """A hash of the model that `finished` stands for."""
    logged: int = 0
    """Where this visit starts in the log. Budgets count from there."""
    count: int = 0


class Generation(Record):
    shared: dict[str, list[dict[str, Finite]]] = {}
    """For each part, the coordinator's weights: one set per candidate."""
    trained: dict[str, dict[str, Finite]] = {}
    owed: dict[str, dict[str, Finite]] = {}
    """What rounding has left out of earlier uploads."""
    private: dict[str, dict[str, Finite]] = {}
    """The layers that the recipe keeps at the site."""
    memory: dict[str, Memory] = {}
    received: dict[str, dict[str, Finite]] = {}
    outbox: dict[str, dict[str, Finite]] = {}
    """A recipe's own state, the arrays that it was sent, and those that wait to be collected."""


class Store:
    def __init__(self, root: Path, run: str) -> None:
        self._root, self.run = root, run
        self._folder = root / "runs" / run
        self.log = SentLog(self._folder / "sent.jsonl")

    def model(self, final: bool) -> Path:
        """An earlier run's model is replaced only by a finished one."""
        return (
            self._root if final or not (self._root / "model").exists() else self._folder
        ) / "model"

    def save(self, record: Record, name: str = "") -> None:
        files.save(self._path(type(record), name), record)

    def drop(self, pattern: str) -> None:
        for path in self._folder.glob(pattern):
            path.unlink()

    def has(self, kind: type[Record]) -> bool:
        return self._path(kind).exists()

    def find(self, kind: type[R], name: str = "") -> R | None:
        try:
            return self.load(kind, name)
        except NoStoreError:
            return None

    def is_enrolled(self) -> bool:
        """Whether all that an enrolment left is still whole."""
        with suppress(NoStoreError):
            self.load(Sign), self.load(Enrol), self._load(self._folder / "generation-1", Generation)
            return True
        return False

    def prune(self) -> None:
        """Drop the state of old runs, and this one's model from its enrolment."""
        shutil.rmtree(self._folder / "model", ignore_errors=True)
        others = {path.parent for path in self._root.glob("runs/*/terms")} - {self._folder}
        for folder in sorted(others, key=lambda each: -each.stat().st_mtime)[RUNS_KEPT - 1 :]:
            _clear(folder)

    def load(self, kind: type[R], name: str = "") -> R:
        return self._load(self._path(kind, name), kind)

    def before(self, step: Step) -> Generation:
        return self._load(self._folder / f"generation-{step.base}", Generation)

    def after(self, step: Step, generation: Generation) -> None:
        files.save(self._folder / f"generation-{step.base + 1}", generation)
        for path in self._folder.glob("generation-*"):
            if int(path.name.rpartition("-")[2]) < step.committed:
                path.unlink()

    def _path(self, kind: type[Record], name: str = "") -> Path:
        return self._folder / (name or kind.__name__.lower())

    def _load(self, path: Path, kind: type[R]) -> R:
        if not path.exists():
            raise NoStoreError
        try:
            return files.load(path, kind)
        except files.DamagedError:
            log.warning("%s is damaged. The site drops its state of this run, and rejoins.", path)
            _clear(self._folder)
            raise NoStoreError from None


def _clear(folder: Path) -> None:
    shutil.rmtree(folder / "model", ignore_errors=True)
    for path in folder.iterdir():
        if path.name not in ("sent.jsonl", "sent"):
            path.unlink()
