"""`fedsift join`: connect a SuperNode, answer its messages, and leave when that is called for."""

import logging
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fedsift import protocol
from fedsift.common import files
from fedsift.common.optional import require
from fedsift.common.words import printable
from fedsift.config.policy import Policy
from fedsift.config.settings import Config, Settings
from fedsift.data import checks
from fedsift.data.federation import prepare, reading_of
from fedsift.data.planning.layouts import plan_layout
from fedsift.data.reading.sites import read_layout
from fedsift.data.samples import Problem
from fedsift.deploy.connection import Connection, LostError, connect
from fedsift.deploy.credentials import Bundle
from fedsift.deploy.tickets import Tickets
from fedsift.errors import RunError, UserError
from fedsift.privacy.noise import require_sampler
from fedsift.protocol import Refusal, Request
from fedsift.protocol.transport import unwrap
from fedsift.schema.agreement import conflicts
from fedsift.values import Terms

log = logging.getLogger("fedsift")
PATIENCE = 60.0
"""Seconds for which a visit waits for the coordinator: to reach it, and then for each request."""
ATTEMPTS = 5
"""At a visit that keeps breaking off."""
USUAL_INTERVAL = 600.0
"""Between visits, for a site that was not told that the federation is a standing one."""
_LINGER = 5.0
"""Flower drops a reply whose node leaves before the coordinator has taken it."""
_LINGER_FOR_SUM = 20.0
"""Under a secure sum or noise, the sum of the scores follows the close."""


@dataclass
class Caller:
    """A site as it calls on the coordinator."""

    folder: Path
    bundle: Bundle
    store: Path
    home: Path
    app: ClientApp
    node_config: dict[str, str]
    takes_code: bool
    _said: str = ""

    def visit(self, patient: bool = False, patience: float = PATIENCE) -> None:
        """Answer until a visit ends. Unless `patient`, leave after a run too, or give up.

        `patience` is how many seconds to wait to reach the coordinator, and then for each request.
        """
        broken_off = 0
        give_up = time.monotonic() + patience
        self._said = ""
        while True:
            try:
                tickets = Tickets(self.store)
                with connect(
                    self.folder, self.bundle, tickets, self.home, self.takes_code
                ) as connection:
                    return self._answer(connection, None if patient else give_up, patience)
            except LostError as lost:
                if connection.connected:
                    broken_off += 1
                    give_up = time.monotonic() + patience
                cause = _sentence(lost.cause)
                hopeless = lost.lasting or broken_off >= ATTEMPTS or time.monotonic() > give_up
                if hopeless and not patient:
                    self.note(cause)
                    raise (UserError if lost.lasting else RunError)(cause) from None
                self._say(f"{cause} Trying again.")
                time.sleep(60 if lost.lasting else 1)

    def repeat(self, every: float | None) -> NoReturn:
        """Visit at an interval. With none, stay connected from one run to the next."""
        while True:
            pause = every or USUAL_INTERVAL
            try:
                self.visit(patient=every is None)
            except (UserError, RunError, OSError) as error:
                log.warning("%s", error)
                pause = pause if isinstance(error, UserError) else min(pause, USUAL_INTERVAL)
            log.info("The next visit is in %g minutes.", round(pause / 60, 1))
            time.sleep(pause)

    def note(self, state: str) -> None:
        """Write the connection's state for `fedsift status`."""
        about = {"name": self.bundle.name, "coordinator": self.bundle.coordinator}
        with suppress(OSError):  # a full disk shows in the files that matter
            files.write_json(
                self.store / "connection.json", {**about, "state": state, "time": files.now()}
            )

    def _answer(self, connection: Connection, give_up: float | None, patience: float) -> None:
        """Answer messages on one connection. With no time to `give_up`, stay after a run."""
        terms: Terms | None = None
        leave_at: float | None = None
        last_heard = time.monotonic()
        while leave_at is None or time.monotonic() < leave_at:
            try:
                message = connection.receive()
            except LostError:
                if leave_at:
                    break
                raise
            is_late = give_up is not None and time.monotonic() > give_up
            if is_late and not connection.connected:
                raise LostError(connection.trouble or connection.why_unreachable())
            if connection.trouble and not leave_at:
                if is_late:
                    connection.connected = False
                    raise LostError(connection.trouble)
                self._say(f"{_sentence(connection.trouble)} Trying again.")
            elif connection.connected:
                give_up = give_up and time.monotonic() + patience
                self._say(f"Connected to {self.bundle.coordinator} as {self.bundle.name!r}.")

            if connection.busy:
                last_heard = time.monotonic()
            is_visit = terms is not None and terms.standing
            if is_visit and not connection.trouble and time.monotonic() > last_heard + patience:
                raise LostError("the visit broke off")
            if message is None:
                if leave_at and connection.busy and not connection.trouble:
                    leave_at = max(leave_at, time.monotonic() + _LINGER)
                continue

            request = _request_in(message)
            if isinstance(request, protocol.Describe):
                terms = request.terms
            if isinstance(request, protocol.Notice) and request.ends_visit == is_visit:
                leaving = is_visit or bool(give_up)
                self._heed(request, leaving)
                if leaving:
                    return
            connection.send(self._reply(message, connection.code))
            last_heard = time.monotonic()
            closes_run = isinstance(request, protocol.Close) and not is_visit
            if leave_at or (give_up and closes_run):
                scores_follow = terms is not None and terms.privacy is not None
                leave_at = last_heard + (_LINGER_FOR_SUM if scores_follow else _LINGER)
        self.note("The run has closed.")

    def _reply(self, message: Message, code: bytes) -> Message:
        """The reply of the installed client app, whatever app the run's `code` names."""
        if code:
            from flwr.cli.install import install_from_fab

            folder = str(install_from_fab(code, self.home, skip_prompt=True))
            if folder not in sys.path:
                sys.path.append(folder)
        run_id, node_id = message.metadata.run_id, message.metadata.dst_node_id
        context = Context(run_id, node_id, {**self.node_config}, RecordDict(), run_config={})
        try:
            return self.app(message, context)
        except ValueError:
            return Message(Error(int(Refusal.UNABLE), "unknown request"), reply_to=message)

    def _heed(self, notice: protocol.Notice, leaving: bool) -> None:
        """Tell the owner. Raises if the site leaves unserved."""
        text = printable(notice.text)
        self.note(text)
        if leaving and notice.outcome != "served":
            raise (UserError if notice.outcome == "refused" else RunError)(text)
        log.info("%s", text if leaving else f"{text} Once that is mended, start this again.")

    def _say(self, text: str) -> None:
        if text != self._said:
            self._said = text
            log.info("%s", text)
            self.note(text)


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
    files.keep_private(store)
    config = {key: str(value) for key, value in owners.items()}
    config |= {"name": bundle.name, "data": str(data.absolute()), "store": str(store)}
    config |= {"keys": str(folder.absolute())}
    with (
        files.locked(store, "is in use by another `fedsift join`. Stop that one."),
        tempfile.TemporaryDirectory() as home,
    ):
        log.info("Joining %s. The model will be in %s.", bundle.coordinator, store / "model")
        yield Caller(folder, bundle, store, Path(home), app, config, policy.allow_code)


def _request_in(message: Message) -> Request | None:
    """A message's request, if that bears on when to leave."""
    for kind in (protocol.Describe, protocol.Close, protocol.Notice):
        if message.metadata.message_type == kind.message_type:
            with suppress(ValueError):  # the site will refuse it
                return kind.unpack(unwrap(message.content))
    return None


def _sentence(cause: str) -> str:
    return f"{cause[0].upper()}{cause[1:]}."


def _check(name: str, data: Path, policy: Policy) -> None:
    """Check the data. With no study's window yet, recordings are cut into a few short ones.

    A doubt stops nothing yet, since the study's settings may settle it.
    """
    reading = policy.applied_to(reading_of(Settings()))
    samples = read_layout(data, plan_layout(data, reading), reading.but(window=2, stride=1000))
    samples = prepare(samples, name, reading.seed)
    for modality, column in samples.columns.items():
        if column.kind not in ("signal", "table"):
            require("torch", f"The {column.kind} in '{modality}'")
    spelling = [Problem(str(data), cause) for cause in conflicts({}, {name: samples.classes})]
    problems = [*checks.inspect(samples, reading.accept), *spelling]
    checks.refuse(problem for problem in problems if not problem.doubt)
    for doubt in checks.condensed(problem for problem in problems if problem.doubt):
        log.warning("Doubt: %s", printable(doubt))
    policy.check_private(samples.columns)
    log.info(
        "The data is in order: %s, %d classes.", ", ".join(samples.columns), len(samples.classes)
    )
