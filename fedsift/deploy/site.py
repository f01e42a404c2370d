"""`fedsift join`: connect a SuperNode, answer its messages, and leave when that is called for."""

import logging
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from flwr.clientapp import ClientApp

from fedsift import protocol
from fedsift.common import files
from fedsift.common.optional import require
from fedsift.common.words import printable
from fedsift.config.policy import Policy
from fedsift.config.settings import Config, Settings
from fedsift.data import checks
from fedsift.data.federation import prepare, reading_of
from fedsift.data.reading.forms import read_site
from fedsift.data.samples import Problem
from fedsift.deploy.connection import Connection, LostError, connect
from fedsift.deploy.credentials import Bundle
from fedsift.deploy.process import free_port
from fedsift.deploy.runtime import Unreachable, WarmRunner
from fedsift.errors import RunError, UserError
from fedsift.privacy.noise import require_sampler
from fedsift.protocol.transport import unwrap
from fedsift.schema.agreement import conflicts

log = logging.getLogger("fedsift")
PATIENCE = 60.0
"""Seconds for which a visit waits for the coordinator: to reach it, and then for each request."""
ATTEMPTS = 5
"""At a visit that keeps breaking off."""
USUAL_INTERVAL = 600.0
"""Between visits, for a site that was not told that the federation is a standing one."""
_LINGER = 5.0
"""Flower drops a reply whose node leaves before the coordinator has taken it."""


@dataclass
class Caller:
    """A site as it calls on the coordinator."""

    folder: Path
    bundle: Bundle
    store: Path
    home: Path
    runner: WarmRunner
    _said: str = ""

    def visit(self, patient: bool = False) -> None:
        """Returns at the end of a visit. Unless `patient`, also after a run; and it may give up."""
        broken, give_up = 0, time.monotonic() + PATIENCE
        while True:
            try:
                with connect(
                    self.folder, self.bundle, self._id(), self.home, self.runner.port
                ) as c:
                    return self._answer(c, None if patient else give_up)
            except LostError as lost:
                if c.connected:
                    broken, give_up = broken + 1, time.monotonic() + PATIENCE
                cause = lost.cause[0].upper() + lost.cause[1:]
                if not patient and (
                    lost.lasting or broken >= ATTEMPTS or time.monotonic() > give_up
                ):
                    self.note(f"{cause}.")
                    raise (UserError if lost.lasting else RunError)(f"{cause}.") from None
                self._say(f"{cause}. Trying again.")
                time.sleep(60 if lost.lasting else 1)

    def repeat(self, every: float | None) -> NoReturn:
        """With no interval, stay connected from one run to the next."""
        while True:
            pause = every or USUAL_INTERVAL
            try:
                self.visit(patient=every is None)
            except (UserError, RunError) as error:
                log.warning("%s", error)
                pause = min(pause, USUAL_INTERVAL) if isinstance(error, RunError) else pause
            log.info("The next visit is in %g minutes.", round(pause / 60, 1))
            self._said = ""
            time.sleep(pause)

    def note(self, state: str) -> None:
        """For `fedsift status`."""
        about = {"name": self.bundle.name, "coordinator": self.bundle.coordinator}
        files.write_json(
            self.store / "connection.json", {**about, "state": state, "time": files.now()}
        )

    def _answer(self, connection: Connection, give_up: float | None) -> None:
        greeted, leave_at, latest = False, None, time.monotonic()
        while leave_at is None or time.monotonic() < leave_at:
            try:
                waiting = connection.has_message()
            except LostError:
                if leave_at:
                    break
                raise
            if connection.trouble and not leave_at:
                if give_up and time.monotonic() > give_up:
                    connection.connected = False
                    raise LostError(connection.trouble)
                self._say(f"{connection.trouble[0].upper()}{connection.trouble[1:]}. Trying again.")
            elif connection.connected:
                give_up = give_up and time.monotonic() + PATIENCE
                self._say(f"Connected to {self.bundle.coordinator} as {self.bundle.name!r}.")
            if connection.busy:
                latest = time.monotonic()
            if greeted and not connection.trouble and time.monotonic() > latest + PATIENCE:
                raise LostError("the visit broke off")
            if not waiting:
                if leave_at and connection.busy and not connection.trouble:
                    leave_at = max(leave_at, time.monotonic() + _LINGER)
                continue
            try:
                message = self.runner.answer()
            except (Unreachable, RuntimeError):
                raise LostError("a message was lost") from None
            kind, latest = message.metadata.message_type, time.monotonic()
            connection.heard, connection.busy = latest, True
            greeted |= kind == protocol.Greet.message_type
            if give_up and kind in (protocol.Close.message_type, protocol.Conclude.message_type):
                leave_at = latest + _LINGER * (1 if kind == protocol.Close.message_type else 4)
            elif leave_at:  # the sum of the scores follows the model
                leave_at = latest + 4 * _LINGER
            if kind == protocol.Notice.message_type:
                notice = protocol.Notice.unpack(unwrap(message.content))
                if greeted == notice.ends_visit and self._heed(
                    notice, leaving=greeted or bool(give_up)
                ):
                    return
        self.note("The run has closed.")

    def _heed(self, notice: protocol.Notice, leaving: bool) -> bool:
        text = printable(notice.text)
        self.note(text)
        if leaving and notice.outcome != "served":
            raise (UserError if notice.outcome == "refused" else RunError)(text)
        log.info("%s", text if leaving else f"{text} Once that is mended, start this again.")
        return leaving

    def _say(self, text: str) -> None:
        if text != self._said:
            self._said = text
            log.info("%s", text)
            self.note(text)

    def _id(self) -> str:
        if not (path := self.store / "id").exists():
            files.write(path, secrets.token_bytes(8))
        return path.read_bytes().hex()[:16]


@contextmanager
def caller(
    folder: Path, data: Path, store: Path | None, owners: Config, app: ClientApp, visits: bool
) -> Iterator[Caller]:
    bundle, policy = Bundle.read(folder / "site.json"), Policy.parse(owners)
    if not (folder / "site.key").exists():
        raise UserError(f"{folder} has no site.key. Put it there from where `keygen` made it.")
    if policy.epsilon != "none":
        require_sampler()
    store = (store or folder / "store").absolute()
    if not (visits and (store / "model").exists() and data.exists()):  # a visit checks what changed
        _check(bundle.name, data, policy)
    config = {key: str(value) for key, value in owners.items()}
    config |= {"name": bundle.name, "data": str(data.absolute()), "store": str(store)}
    config |= {"keys": str(folder.absolute())}
    with (
        files.locked(store, "is in use by another `fedsift join`. Stop that one."),
        tempfile.TemporaryDirectory() as home,
    ):
        runner = WarmRunner(free_port(), app, config, Path(home) if policy.allow_code else None)
        log.info("Joining %s. The model will be in %s.", bundle.coordinator, store / "model")
        yield Caller(folder, bundle, store, Path(home), runner)


def _check(name: str, data: Path, policy: Policy) -> None:
    """The study's window is not known yet, so recordings are cut into a few short ones."""
    reading = policy.applied_to(reading_of(Settings(window=2, stride=1000)))
    samples = prepare(read_site(data, reading), name, reading.seed)
    for modality, column in samples.columns.items():
        if column.kind not in ("signal", "table"):
            require("torch", f"The {column.kind} in '{modality}'")
    spelling = [Problem(str(data), cause) for cause in conflicts({}, {name: samples.classes})]
    checks.refuse(problems := [*checks.inspect(samples), *spelling])
    for doubt in checks.condensed(problem for problem in problems if problem.doubt):
        log.warning("Doubt: %s", printable(doubt))
    policy.check_private(samples.columns)
    log.info(
        "The data is in order: %s, %d classes.", ", ".join(samples.columns), len(samples.classes)
    )
