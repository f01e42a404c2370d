"""What the coordinator of a standing federation keeps.

OUT/charter          the settings, the frames and the erasures
OUT/members/NAME     all that one site has sent
OUT/damaged/NAME     such a file that cannot be read, until its site has come again

Each file is replaced whole, so a crash counts nothing twice.
"""

import logging
from collections.abc import Iterator
from pathlib import Path

from fedsift.common import files
from fedsift.common.records import Finite, Record
from fedsift.config.settings import Config
from fedsift.storage import records
from fedsift.storage.checkpoint import Traffic
from fedsift.values import Contribution, FinalScores, Moments, Profile, Shape

log = logging.getLogger("fedsift")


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
    holders: list[str] = []
    """The roster's other sites then. Any may hold its sums, whatever the members' files say."""


class StandingState(Record):
    run: str
    config: Config
    rules: int
    """By which its sites read their files."""
    multi_label: bool
    frames: dict[str, list[Frame]] = {}
    """For each modality the frame in use; and the next, while sums in that are being gathered."""
    refused: dict[str, str] = {}
    erasures: list[Erasure] = []
    epoch: int = 0
    """Counts the steps of erasures, so that a model can be told to be from before one."""


class Deposit(Record):
    """A member's contribution in one frame. It is empty if the site withholds the modality."""

    edition: str
    classes: list[str] = []
    """Of the signature's rows. Their numbers change as the federation's classes do."""
    contribution: Contribution = Contribution()


class KeptSummand(Record):
    """A member's part of a statistic."""

    edition: str
    basis: str
    """Names the schema and the fields that it was computed for."""
    vector: bytes


class StandingMember(Record):
    profile: Profile
    edition: str
    deposits: dict[str, Deposit] = {}
    """By frame."""
    summands: dict[str, list[KeptSummand]] = {}
    """By statistic: for the frames in use, and for any that are proposed."""
    trials: Finite | None = None
    enrolled: str = ""
    closed: str = ""
    """The stamps of the last such steps that it has answered."""
    epoch: int | None = None
    """In which its model was made, if it has one."""
    scores: FinalScores | None = None
    scored_classes: list[str] = []
    rho: float = 0.0
    """The privacy that it has spent here."""
    visits: int = 0
    last_visit: str = ""
    traffic: Traffic = Traffic()

    def summand(self, statistic: str, basis: str) -> KeptSummand | None:
        return next(
            (kept for kept in self.summands.get(statistic, []) if kept.basis == basis), None
        )

    def outline(self) -> "StandingMember":
        """The member without its contributions, which stay on disk until they are needed."""
        deposits = {
            frame: Deposit(edition=deposit.edition, classes=deposit.classes)
            for frame, deposit in self.deposits.items()
        }
        return self.but(deposits=deposits)


class LostMemberError(Exception):
    """A member's file is damaged or gone."""

    def __init__(self, site: str) -> None:
        super().__init__(site)
        self.site = site


class Archive:
    def __init__(self, out: Path) -> None:
        self._state = out / "charter"
        self._members, self._damaged = out / "members", out / "damaged"

    def state(self) -> StandingState | None:
        return records.load(self._state, StandingState) if self._state.exists() else None

    def save_state(self, state: StandingState) -> None:
        records.save(self._state, state)

    def member(self, name: str) -> StandingMember:
        member = self._read(self._path(name))
        if member is None:
            raise LostMemberError(name)
        return member

    def members(self) -> Iterator[StandingMember]:
        for path in sorted(self._members.glob("*")):
            if path.name.startswith("."):  # half written in a crash
                path.unlink()
            elif member := self._read(path):
                yield member

    def is_set_aside(self, name: str) -> bool:
        return (self._damaged / files.folder_name(name)).exists()

    def save_member(self, member: StandingMember) -> None:
        path = self._path(member.profile.name)
        records.save(path, member)
        (self._damaged / path.name).unlink(missing_ok=True)

    def delete_member(self, name: str) -> None:
        for folder in (self._members, self._damaged):
            (folder / files.folder_name(name)).unlink(missing_ok=True)

    def _read(self, path: Path) -> StandingMember | None:
        """The member in a file. One that is damaged is set aside."""
        try:
            return records.load(path, StandingMember)
        except FileNotFoundError:
            return None
        except files.DamagedError:
            self._damaged.mkdir(exist_ok=True)
            path.replace(self._damaged / path.name)
            log.warning("%s is damaged, and is set aside. Its site will send it all again.", path)
            return None

    def _path(self, name: str) -> Path:
        return self._members / files.folder_name(name)
