"""The scheduler of a standing federation: it serves visits, many at a time, until it is stopped."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn

from flwr.app import Message
from flwr.serverapp import Grid

from fedsift.common import files
from fedsift.common.words import printable, size, some
from fedsift.errors import RunError
from fedsift.protocol import Description, Refusal, Reply, Request
from fedsift.protocol.transport import Deployed, Erased, Roll, wrap
from fedsift.storage.standing import LostMemberError
from strategies.exchange import checks
from strategies.federation import erasures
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
        self._given: Roll | None = None
        self._roll = Roll()
        """The grid's, and that with the erasures which it has forgotten."""
        self._recalled: set[Erased] = set()
        """The erasures that visitors have brought back."""
        self._open: dict[str, _OpenVisit] = {}
        self._connected_at: dict[str, str] = {}
        """For each site whose visit has begun, when it connected."""

    def poll(self) -> bool:
        """Do all that can be done now. Returns whether any visit is under way."""
        try:
            self._poll()
        except LostMemberError as lost:
            log.warning("The file of %r is lost. It will send its sums again.", lost.site)
            self._break_off(list(self._open))
            self._federation.reread()
            self._given, self._publisher.stale = None, True
        return bool(self._open) or self._given is None

    def _poll(self) -> None:
        if self._fleet.roll is not self._given:
            self._follow()
        self._begin_new_visits()

        waiting = {entry.message_id: entry for entry in self._open.values()}
        for message in self._grid.pull_messages(list(waiting)):
            entry = waiting[message.metadata.reply_to_message_id]
            if self._open.get(entry.visit.name) is entry:
                self._take(entry, message)
        for entry in list(self._open.values()):
            if time.monotonic() > entry.deadline:
                self._fleet.abandon(entry.message_id)
                self._take(entry, None)

        if self._federation.is_overdue():
            self._federation.review()
            self._publisher.stale = True
        self._publisher.refresh()

    def _follow(self) -> None:
        """Apply the grid's roll: end the visits that it rules out, and carry out its erasures."""
        federation, is_first = self._federation, self._given is None
        self._given = self._fleet.roll
        before, roll = self._roll, self._given.remembering({*federation.erased, *self._recalled})
        self._fleet.remembered = tuple(sorted(roll.erasures))
        if roll == before and not is_first:
            return
        self._roll = self._publisher.roll = roll
        due = federation.to_erase(roll)
        # Any visit may hold what is to be erased.
        self._break_off([name for name in self._open if due or name not in roll.sites])
        for name, requested in due:
            federation.erase(name, requested, roll)
            log.info("Site %r is erased. The receipt is in %s.", name, federation.out / "erasures")
        self._publisher.write()
        if is_first or roll.sites != before.sites:
            awaited = sorted(roll.sites - set(federation.members))
            log.info("Members: %s. Awaited: %s.", some(sorted(federation.members)), some(awaited))

    def _break_off(self, names: list[str]) -> None:
        """End these visits. A site that is still here and still on the roll begins again."""
        for name in names:
            self._fleet.abandon(self._open.pop(name).message_id)
            self._connected_at.pop(name, None)

    def _recall(self, visitor: str, seals: list[bytes]) -> bool:
        """Take up the erasures that only a visitor remembers. Returns whether there were any."""
        forgotten = self._roll.forgotten(erasures.unsealed(seals, self._roll))
        for name, _ in forgotten:
            log.warning("Site %r remembers that %r was erased, so it is again.", visitor, name)
        if forgotten:
            self._recalled.update(forgotten)
            self._break_off(list(self._open))
            self._given = None
        return bool(forgotten)

    def _begin_new_visits(self) -> None:
        roll = self._roll
        nodes = {node.name: node for node in self._grid.get_nodes() if node.name in roll.sites}
        for name in self._connected_at.keys() - nodes.keys():
            del self._connected_at[name]
        for name, node in nodes.items():
            is_new = self._connected_at.get(name) != node.last_activated_at
            if is_new and self._fleet.roll is self._given:
                self._connected_at[name] = node.last_activated_at
                if earlier := self._open.pop(name, None):
                    self._fleet.abandon(earlier.message_id)
                visit = Visit(self._federation, name, erasures.sealed(roll))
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
                self._end(entry, str(error), checks.outcome_of(message))
                return
            log.warning("The visit of %r broke off: %s.", name, error)
            del self._open[name]
            if message is None or checks.error_code(message) == Refusal.NO_STORE:
                self._connected_at.pop(name, None)  # if it is still there, begin again
            return
        entry.visit.traffic.up += length
        if not (isinstance(reply, Description) and self._recall(name, reply.erasures)):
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

    def _end(
        self,
        entry: _OpenVisit,
        refusal: str | None,
        outcome: Literal["refused", "early"] = "refused",
    ) -> None:
        visit = entry.visit
        entry.question = None
        self._federation.refuse(visit.name, refusal)
        visit.book()
        if refusal:
            ending = (
                "The coordinator refused this visit" if outcome == "refused" else "The visit failed"
            )
            visit.end_with(outcome, f"{ending}: {refusal}.")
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
