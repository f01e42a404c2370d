"""What a site keeps on disk, so that it can restart between any two messages.

STORE/model/                     the last finished model, or else the first enrolment's
STORE/runs/RUN/sent.jsonl        everything that was sent
STORE/runs/RUN/terms, sign, enrol    what stays fixed through the run
STORE/runs/RUN/generation-N      encoders and the recipe's state after the site's N-th step
"""

from pathlib import Path
from typing import TypeVar

from client_app.sent_log import SentLog
from fedsift import files
from fedsift.protocol import Reading, Step
from fedsift.records import Finite, Memory, Record

R = TypeVar("R", bound=Record)


class NoStoreError(Exception):
    """The coordinator speaks of a state that this store does not have."""


class Terms(Record):
    """How the data was read for this run, and a hash of what was found. The hash stays here."""

    reading: Reading
    fingerprint: str
    unlabelled: str | None = None
    """The same for the samples without a label. Format 1 has none."""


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
        self._root = root
        self._folder = root / "runs" / run
        self.log = SentLog(self._folder / "sent.jsonl")

    def model(self, final: bool) -> Path:
        """An earlier run's model is replaced only by a finished one."""
        return (
            self._root if final or not (self._root / "model").exists() else self._folder
        ) / "model"

    def save(self, record: Record) -> None:
        files.save(self._path(type(record)), record)

    def has(self, kind: type[Record]) -> bool:
        return self._path(kind).exists()

    def load(self, kind: type[R]) -> R:
        return self._load(self._path(kind), kind)

    def before(self, step: Step) -> Generation:
        return self._load(self._folder / f"generation-{step.base}", Generation)

    def after(self, step: Step, generation: Generation) -> None:
        files.save(self._folder / f"generation-{step.base + 1}", generation)
        for path in self._folder.glob("generation-*"):
            if int(path.name.rpartition("-")[2]) < step.committed:
                path.unlink()

    def _path(self, kind: type[Record]) -> Path:
        return self._folder / kind.__name__.lower()

    def _load(self, path: Path, kind: type[R]) -> R:
        if not path.exists():
            raise NoStoreError
        return files.load(path, kind)
