"""Serving visits over a Flower grid, many at a time, until the process is stopped."""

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
from strategies.base import Strategy
from strategies.loop.link import is_own_answer, opened
from strategies.standing.federation import Federation
from strategies.standing.outputs import Outputs
from strategies.standing.visit import Ask, RefusedError, Steps, Visit

log = logging.getLogger("fedsift")


@dataclass
class _Call:
    """A visit, and the message whose answer it waits for."""

    visit: Visit
    node: int
    steps: Steps
    asked: Ask | None = None
    """None once it is over, and only its notice is on the way."""
    message: str = ""
    deadline: float = 0.0


class Desk:
    def __init__(self, federation: Federation, grid: Grid) -> None:
        assert isinstance(grid, Deployed)
        self._federation, self._grid, self._fleet = federation, grid, grid
        self._outputs = Outputs(federation, grid.roll)
        self._roll: Roll | None = None
        self._calls: dict[str, _Call] = {}
        self._since: dict[str, str] = {}

    def attend(self) -> bool:
        """Do all that can be done now. Returns whether any visit is under way."""
        if self._fleet.roll is not self._roll:
            self._follow(self._fleet.roll)
        nodes = {
            node.name: node
            for node in self._grid.get_nodes()
            if node.name in self._fleet.roll.sites
        }
        self._since = {name: since for name, since in self._since.items() if name in nodes}
        for name, node in nodes.items():
            if self._since.get(name) != node.last_activated_at and self._fleet.roll is self._roll:
                self._since[name] = node.last_activated_at
                self._begin(name, node.node_id)
        waiting = {call.message: call for call in self._calls.values()}
        for reply in self._grid.pull_messages(list(waiting)):
            self._take(waiting[reply.metadata.reply_to_message_id], reply)
        for call in [call for call in self._calls.values() if time.monotonic() > call.deadline]:
            self._fleet.abandon(call.message)
            self._take(call, None)
        if self._federation.is_overdue():
            self._federation.review()
            self._outputs.stale = True
        self._outputs.refresh()
        return bool(self._calls)

    def _follow(self, roll: Roll) -> None:
        federation, before, self._roll = self._federation, self._roll, roll
        if roll == before:
            return
        due = federation.to_erase(roll)
        for name in [name for name in self._calls if due or name not in roll.sites]:
            self._fleet.abandon(self._calls.pop(name).message)  # it may hold what is to be erased
            self._since.pop(name, None)
        for name, requested in due:
            federation.erase(name, requested)
            log.info("Site %r is erased. The receipt is in %s.", name, federation.out / "erasures")
        self._outputs.roll = roll
        self._outputs.write()
        awaited = sorted(roll.sites - set(federation.members))
        log.info("Members: %s. Awaited: %s.", some(sorted(federation.members)), some(awaited))

    def _begin(self, name: str, node: int) -> None:
        if earlier := self._calls.pop(name, None):
            self._fleet.abandon(earlier.message)
        visit = Visit(self._federation, name)
        self._calls[name] = call = _Call(visit, node, visit.steps())
        self._advance(call, None)

    def _take(self, call: _Call, message: Message | None) -> None:
        if call.asked is None:
            del self._calls[call.visit.name]
            return
        try:
            reply, length = opened(message, call.asked.reply, call.asked.largest)
        except ValueError as error:
            if is_own_answer(message):
                self._end(call, str(error))
                return
            log.warning("The visit of %r broke off: %s.", call.visit.name, error)
            del self._calls[call.visit.name]
            if message is None or message.error.code == Refusal.NO_STORE:
                self._since.pop(call.visit.name, None)  # if it is still there, begin again
            return
        call.visit.traffic.up += length
        self._advance(call, reply)

    def _advance(self, call: _Call, reply: Reply | None) -> None:
        try:
            call.asked = call.steps.send(reply)
        except StopIteration:
            self._end(call, None)
        except RefusedError as error:
            self._end(call, str(error))
        else:
            self._send(call, call.asked.request)

    def _end(self, call: _Call, refusal: str | None) -> None:
        visit, call.asked = call.visit, None
        self._federation.refuse(visit.name, refusal)
        visit.book()
        if refusal:
            visit.notice = visit.closing(
                "refused", f"The coordinator refused this visit: {refusal}."
            )
            log.warning("Site %r was refused: %s.", visit.name, printable(refusal))
        else:
            news, moved = (
                "; ".join(dict.fromkeys(visit.news)),
                size(visit.traffic.up + visit.traffic.down),
            )
            log.info("Site %r %s (%s).", visit.name, news or "came, with nothing new", moved)
        self._outputs.stale = True
        self._outputs.refresh()
        self._send(call, visit.notice)

    def _send(self, call: _Call, request: Request) -> None:
        """A slow visitor holds no one up, so it may take as long as an enrolment."""
        settings, blob = self._federation.settings, request.pack()
        seconds = max(settings.wait, settings.deadline)
        message = Message(wrap(blob), call.node, request.message_type, ttl=seconds + 60)
        self._grid.push_messages([message])
        call.message, call.deadline = message.metadata.message_id, time.monotonic() + seconds
        call.visit.traffic.down += len(blob)


def serve(strategy: Strategy, grid: Grid, out: Path) -> NoReturn:
    try:
        with files.locked(out, "is in use by a run. Stop it, or choose another."):
            desk = Desk(Federation(strategy, out), grid)
            log.info(
                "The outputs are in %s. This serves visits until it is stopped.", out.absolute()
            )
            while True:
                time.sleep(0.05 if desk.attend() else 0.25)
    except OSError as error:
        raise RunError(f"Cannot write in {out}: {error.strerror}. Nothing is lost.") from error
