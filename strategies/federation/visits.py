"""The scheduler of a standing federation: it serves visits, many at a time, until it is stopped."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from flwr.app import Message
from flwr.serverapp import Grid

from fedsift.common import files
from fedsift.common.words import printable, size, some
from fedsift.errors import RunError
from fedsift.protocol import Refusal, Reply, Request
from fedsift.protocol.transport import Deployed, Roll, wrap
from strategies.exchange import checks
from strategies.federation.members import StandingFederation
from strategies.federation.standing_outcome import Publisher
from strategies.federation.visit import Question, RefusedError, Steps, Visit
from strategies.hooks import Hooks

log = logging.getLogger("fedsift")


def serve(strategy: Hooks, grid: Grid, out: Path) -> NoReturn:
    try:
        with files.locked(out, "is in use by a run. Stop it, or choose another."):
            scheduler = VisitScheduler(StandingFederation(strategy, out), grid)
            log.info(
                "The outputs are in %s. This serves visits until it is stopped.", out.absolute()
            )
            while True:
                is_busy = scheduler.poll()
                time.sleep(0.05 if is_busy else 0.25)
    except OSError as error:
        raise RunError(f"Cannot write in {out}: {error.strerror}. Nothing is lost.") from error


@dataclass
class _OpenVisit:
    """A visit, and the message whose answer it waits for."""

    visit: Visit
    node: int
    steps: Steps
    question: Question | None = None
    """None once it is over, and only its notice is on the way."""
    message_id: str = ""
    deadline: float = 0.0


class VisitScheduler:
    def __init__(self, federation: StandingFederation, grid: Grid) -> None:
        assert isinstance(grid, Deployed)
        self._federation, self._grid, self._fleet = federation, grid, grid
        self._publisher = Publisher(federation, grid.roll)
        self._roll: Roll | None = None
        self._open: dict[str, _OpenVisit] = {}
        self._connected_at: dict[str, str] = {}
        """For each site whose visit has begun, when it connected."""

    def poll(self) -> bool:
        """Do all that can be done now. Returns whether any visit is under way."""
        if self._fleet.roll is not self._roll:
            self._follow(self._fleet.roll)
        self._begin_new_visits()

        waiting = {entry.message_id: entry for entry in self._open.values()}
        for message in self._grid.pull_messages(list(waiting)):
            self._take(waiting[message.metadata.reply_to_message_id], message)
        for entry in list(self._open.values()):
            if time.monotonic() > entry.deadline:
                self._fleet.abandon(entry.message_id)
                self._take(entry, None)

        if self._federation.is_overdue():
            self._federation.review()
            self._publisher.stale = True
        self._publisher.refresh()
        return bool(self._open)

    def _follow(self, roll: Roll) -> None:
        """Apply a new roll: end the visits that it rules out, and carry out its erasures."""
        federation, before = self._federation, self._roll
        self._roll = roll
        if roll == before:
            return
        due = federation.to_erase(roll)
        for name in list(self._open):
            if due or name not in roll.sites:  # any visit may hold what is to be erased
                self._fleet.abandon(self._open.pop(name).message_id)
                self._connected_at.pop(name, None)
        for name, requested in due:
            federation.erase(name, requested)
            log.info("Site %r is erased. The receipt is in %s.", name, federation.out / "erasures")
        self._publisher.roll = roll
        self._publisher.write()
        awaited = sorted(roll.sites - set(federation.members))
        log.info("Members: %s. Awaited: %s.", some(sorted(federation.members)), some(awaited))

    def _begin_new_visits(self) -> None:
        sites = self._fleet.roll.sites
        nodes = {node.name: node for node in self._grid.get_nodes() if node.name in sites}
        for name in self._connected_at.keys() - nodes.keys():
            del self._connected_at[name]
        for name, node in nodes.items():
            is_new = self._connected_at.get(name) != node.last_activated_at
            if is_new and self._fleet.roll is self._roll:
                self._connected_at[name] = node.last_activated_at
                if earlier := self._open.pop(name, None):
                    self._fleet.abandon(earlier.message_id)
                visit = Visit(self._federation, name)
                self._open[name] = _OpenVisit(visit, node.node_id, visit.steps())
                self._advance(self._open[name], None)

    def _take(self, entry: _OpenVisit, message: Message | None) -> None:
        """Take the answer to a visit's last message, or the lack of one."""
        name, question = entry.visit.name, entry.question
        if question is None:
            del self._open[name]
            return
        try:
            reply, length = checks.open_reply(message, question.reply, question.largest)
        except ValueError as error:
            if checks.is_from_site(message):
                self._end(entry, str(error))
                return
            log.warning("The visit of %r broke off: %s.", name, error)
            del self._open[name]
            if message is None or checks.error_code(message) == Refusal.NO_STORE:
                self._connected_at.pop(name, None)  # if it is still there, begin again
            return
        entry.visit.traffic.up += length
        self._advance(entry, reply)

    def _advance(self, entry: _OpenVisit, reply: Reply | None) -> None:
        try:
            entry.question = entry.steps.send(reply)
        except StopIteration:
            self._end(entry, None)
        except RefusedError as error:
            self._end(entry, str(error))
        else:
            self._send(entry, entry.question.request)

    def _end(self, entry: _OpenVisit, refusal: str | None) -> None:
        visit = entry.visit
        entry.question = None
        self._federation.refuse(visit.name, refusal)
        visit.book()
        if refusal:
            visit.end_with("refused", f"The coordinator refused this visit: {refusal}.")
            log.warning("Site %r was refused: %s.", visit.name, printable(refusal))
        else:
            news = "; ".join(dict.fromkeys(visit.news)) or "came, with nothing new"
            log.info(
                "Site %r %s (%s).", visit.name, news, size(visit.traffic.up + visit.traffic.down)
            )
        self._publisher.stale = True
        self._publisher.refresh()
        self._send(entry, visit.notice)

    def _send(self, entry: _OpenVisit, request: Request) -> None:
        settings, blob = self._federation.settings, request.pack()
        seconds = max(settings.wait, settings.deadline)  # a slow visitor holds no one up
        message = Message(wrap(blob), entry.node, request.message_type, ttl=seconds + 60)
        self._grid.push_messages([message])
        entry.message_id = message.metadata.message_id
        entry.deadline = time.monotonic() + seconds
        entry.visit.traffic.down += len(blob)
