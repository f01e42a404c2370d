"""What the coordinator keeps. Each file is replaced whole, so a crash counts nothing twice.

OUT/charter          the settings, the frames and the erasures
OUT/members/NAME     all that one site has sent
"""

from collections.abc import Iterator
from pathlib import Path

from fedsift.common import files
from fedsift.common.records import Finite, Record
from fedsift.config.settings import Config
from fedsift.protocol import Description, FinalScores, Signature
from fedsift.values import Factor, Moments, Shape
from strategies.loop.state import Traffic


class Frame(Record):
    """One modality's scales and space."""

    id: str
    shape: Shape
    moments: Moments | None = None
    wide: Moments | None = None
    founders: int
    since: float
    """When it was proposed."""
    tainted: bool = False
    """It may have been made with the moments of a site that is now erased."""


class Erasure(Record):
    site: str
    requested: str
    removed: str = ""
    """When its sums and its names had left every file."""
    rescaled: str = ""
    """When the last tainted frame was replaced."""
    epochs: list[int] = []
    """The epoch that began at each of the two."""


class Charter(Record):
    run: str
    config: Config
    rules: int
    multi_label: bool
    frames: dict[str, list[Frame]] = {}
    """For each modality the frame in use; and the next, while sums in that are being gathered."""
    refused: dict[str, str] = {}
    erasures: list[Erasure] = []
    epoch: int = 0
    """Counts the steps of erasures, so that a model can be told to be from before one."""


class Contribution(Record):
    """In one frame. A site without labels has only moments, and one that withholds it, nothing."""

    edition: str
    classes: list[str] = []
    """Of the signature's rows. Their numbers change as the federation's classes do."""
    signature: Signature | None = None
    moments: Moments | None = None
    scatter: Factor | None = None


class Member(Record):
    description: Description
    edition: str
    contributions: dict[str, Contribution] = {}
    """By frame."""
    trials: Finite | None = None
    refitted: str = ""
    finished: str = ""
    epoch: int | None = None
    """In which its model was made, if it has one."""
    scores: FinalScores | None = None
    scored_classes: list[str] = []
    rho: float = 0.0
    """The privacy that it has spent here."""
    visits: int = 0
    last_visit: str = ""
    traffic: Traffic = Traffic()

    def outline(self) -> "Member":
        """Without the sums, which stay on disk until they are needed."""
        bare = {
            at: Contribution(edition=c.edition, classes=c.classes)
            for at, c in self.contributions.items()
        }
        return self.but(contributions=bare)


class Archive:
    def __init__(self, out: Path) -> None:
        self._charter, self._members = out / "charter", out / "members"

    def charter(self) -> Charter | None:
        return files.load(self._charter, Charter) if self._charter.exists() else None

    def save(self, record: Charter | Member) -> None:
        path = self._charter if isinstance(record, Charter) else self._path(record.description.name)
        files.save(path, record)

    def member(self, name: str) -> Member:
        return files.load(self._path(name), Member)

    def members(self) -> Iterator[Member]:
        for path in sorted(self._members.glob("*")):
            if path.name.startswith("."):  # half written in a crash
                path.unlink()
                continue
            try:
                yield files.load(path, Member)
            except files.DamagedError as error:
                remedy = "Or delete it, and the site sends it all again at its next visit."
                raise files.DamagedError(f"{error} {remedy}") from None

    def delete(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return self._members / files.folder_name(name)
