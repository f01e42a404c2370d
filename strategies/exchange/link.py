"""Talking to the sites of a cohort by name, over Flower's grid and with a deadline."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, TypeVar

from flwr.app import Message
from flwr.serverapp import Grid

from fedsift import limits, protocol
from fedsift.common import files
from fedsift.common.words import some
from fedsift.deploy.embedded import EmbeddedGrid
from fedsift.errors import UserError
from fedsift.protocol import Describe, Description, Refusal, Reply, Request
from fedsift.protocol.transport import Deployed, Roll, wrap
from fedsift.values import Profile
from strategies.exchange import checks
from strategies.exchange.journal import Journal

log = logging.getLogger("fedsift")
R = TypeVar("R", bound=Reply)

ATTEMPTS = 3
"""At a round or a sum that too few sites answer."""
HELD_SECONDS = 10.0
"""Between two questions to a site whose owner has yet to approve the study."""


class Link:
    def __init__(self, grid: Grid, journal: Journal, run: str) -> None:
        self._grid, self._journal, self._run = grid, journal, run
        self._fleet = grid if isinstance(grid, Deployed) else None
        self._deployed = False
        self._nodes: dict[str, int] = {}
        self._connected_at: dict[int, str] = {}
        self._met: set[int] = set()
        """The nodes that need not be asked who they are until they connect anew."""
        self._held_until: dict[int, float] = {}
        self._presence: Mapping[str, object] = {}
        self.profiles: dict[str, Profile] = {}
        self.refused: dict[str, str] = {}
        self.lost_stores: set[str] = set()
        self.hopeless: list[str] = []
        """Why nodes of this very process were not met. Waiting will not mend them."""

    def online(self) -> set[str]:
        """The sites that were connected at the last `meet`."""
        return set(self._nodes)

    @property
    def roll(self) -> Roll:
        return self._fleet.roll if self._fleet else Roll()

    def meet(self, request: Describe, seconds: float) -> list[str]:
        """Ask new nodes who they are, and return the names of those that answered."""
        registered = self._registered()
        now = time.monotonic()
        strangers = [
            node
            for node in sorted(registered.keys() - self._met)
            if now >= self._held_until.get(node, now)
        ]
        blob = request.pack()
        answers = self._send(dict.fromkeys(strangers, (request, blob)), seconds)

        arrived: dict[str, int] = {}
        self.hopeless = []
        for node in strangers:
            answer = answers.get(node)
            try:
                description, size = checks.open_reply(
                    answer, Description, checks.LARGEST_DESCRIPTION
                )
                profile = checks.profile_in(description, registered[node])
            except ValueError as error:
                self._not_met(node, registered[node] or f"node {node}", answer, str(error))
                continue
            name = profile.name
            if arrived.setdefault(name, node) != node:
                raise UserError(f"Two nodes call themselves {name!r}. Give each its own name.")
            self._journal.book_meeting(name, request, len(blob), description, size)
            self._deployed |= not profile.simulated_sites
            self._met.add(node)
            self._nodes[name] = node
            self.profiles[name] = profile
            self.refused.pop(name, None)
        self._write_presence()
        return sorted(arrived)

    def ask(
        self,
        requests: Mapping[str, Request],
        kind: type[R],
        largest: Mapping[str, int],
        seconds: float,
    ) -> dict[str, R]:
        """The valid replies that came in time and are no larger than `largest`, in order of name.

        The others are reported.
        """
        nodes = {name: self._nodes[name] for name in sorted(requests.keys() & self._nodes.keys())}
        outgoing = {node: (requests[name], requests[name].pack()) for name, node in nodes.items()}
        answers = self._send(outgoing, seconds)
        replies = {}
        for name, node in nodes.items():
            request, blob = outgoing[node]
            self._journal.book(name, request, len(blob))
            answer = answers.pop(node, None)
            try:
                replies[name], size = checks.open_reply(answer, kind, largest[name])
            except ValueError as error:
                self._failed(name, request, answer, largest[name], str(error))
            else:
                self._journal.book(name, replies[name], size)
        return replies

    def turn_away(
        self, name: str, cause: str, outcome: Literal["refused", "early"] = "refused"
    ) -> None:
        self._journal.trouble(name, "was turned away", cause)
        self._dismiss(self._nodes.pop(name), name, cause, outcome)

    def _registered(self) -> dict[int, str]:
        """The connected nodes and their keys' names. Those that left or came anew are forgotten."""
        nodes = list(self._grid.get_nodes())
        registered = {node.node_id: node.name for node in nodes}
        connected_at = {node.node_id: node.last_activated_at for node in nodes}
        self._deployed |= any(registered.values())
        self._met = {
            node for node in self._met if connected_at.get(node) == self._connected_at[node]
        }
        self._connected_at = connected_at
        self._nodes = {name: node for name, node in self._nodes.items() if node in registered}
        return registered

    def _not_met(self, node: int, name: str, answer: Message | None, cause: str) -> None:
        self._journal.trouble(name, "was not met", cause)
        if checks.error_code(answer) == Refusal.HELD:
            self._held_until[node] = time.monotonic() + HELD_SECONDS
            return
        if answer and isinstance(self._grid, EmbeddedGrid):
            self.hopeless.append(cause)
        if self._deployed and checks.is_from_site(answer):
            self._nodes.pop(name, None)
            self._dismiss(node, name, cause, checks.outcome_of(answer))

    def _failed(
        self, name: str, request: Request, answer: Message | None, largest: int, cause: str
    ) -> None:
        """Deal with a site that gave no valid reply."""
        code = checks.error_code(answer)
        if code == Refusal.NO_STORE:
            self.lost_stores.add(name)
            self._met.discard(self._nodes[name])
        if code is None:  # bytes may have left the site all the same
            traffic = self._journal.traffic[name]
            traffic.unbooked = (traffic.unbooked[0] + largest, traffic.unbooked[1])
            if 0 < getattr(request, "room", 0) < limits.MESSAGE_BYTES:
                # That may be all of its budget, so ask again what it has really spent.
                self._met.discard(self._nodes[name])

        joining = isinstance(request, protocol.Sign | protocol.Enrol)
        if code in (Refusal.UNABLE, Refusal.DISK) and self._deployed and joining:
            self.turn_away(name, cause, checks.outcome_of(answer))
        elif answer and answer.has_content():
            self._journal.trouble(name, "was refused", cause)
        else:
            self._journal.trouble(name, "dropped out", cause)

    def _dismiss(
        self, node: int, name: str, cause: str, outcome: Literal["refused", "early"]
    ) -> None:
        """Tell a site why, and speak to it no more until it connects anew."""
        self._met.add(node)
        self.refused[name] = cause
        if self._deployed:
            text = f"The run goes on without this site: {cause}."[: limits.NOTICE_LENGTH]
            notice = protocol.Notice(run=self._run, outcome=outcome, text=text)
            message = Message(wrap(notice.pack()), node, notice.message_type, ttl=600)
            self._grid.push_messages([message])

    def _write_presence(self) -> None:
        here = sorted(self._nodes)
        awaited = sorted(self.roll.sites - {*here, *self.refused})
        absent = left_out(self.roll, self.refused, self.roll.sites)
        presence = {"connected": here, "awaited": awaited, "left_out": absent}
        if self._fleet and presence != self._presence:
            self._presence = presence
            files.write_json(self._journal.out / "presence.json", presence)
            log.info("Here: %s. Awaited: %s.", some(here), some(awaited))

    def _send(
        self, outgoing: Mapping[int, tuple[Request, bytes]], seconds: float
    ) -> dict[int, Message]:
        """Send each node its request, and return the answers that come within `seconds`."""
        if not outgoing:
            return {}
        messages = [
            Message(wrap(blob), node, request.message_type, ttl=seconds + 60)
            for node, (request, blob) in outgoing.items()
        ]
        self._grid.push_messages(messages)
        # An error comes from the SuperLink, so a reply is matched by its message, not its sender.
        waiting = {sent.metadata.message_id: sent.metadata.dst_node_id for sent in messages}
        answers = {}
        deadline = time.monotonic() + seconds
        pause = 0.01
        while True:
            for answer in self._grid.pull_messages(list(waiting)):
                node = waiting.pop(answer.metadata.reply_to_message_id, None)
                if node is None:
                    continue
                if checks.error_code(answer) == Refusal.MISTAKE and not self._deployed:
                    raise UserError(answer.error.reason)  # no real site may end everyone's run
                answers[node] = answer
            if not waiting or time.monotonic() > deadline:
                break
            time.sleep(pause)
            pause = min(2 * pause, 0.2)
        if self._fleet:
            for message_id in waiting:
                self._fleet.abandon(message_id)
        return answers


def left_out(
    roll: Roll, refused: Mapping[str, str], members: Iterable[str]
) -> list[dict[str, str]]:
    """For the summary: the sites that take no part, or no more."""
    erased = {name for name, _ in roll.erasures}
    states = dict.fromkeys(roll.sites - set(members), "awaited") | dict.fromkeys(refused, "refused")
    states |= {name: "erased" if name in erased else "revoked" for name in roll.revoked}
    return [
        {"site": name, "state": state, "cause": refused[name] if state == "refused" else ""}
        for name, state in sorted(states.items())
    ]


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Whether the condition came true within so many seconds."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.5)
    return True
