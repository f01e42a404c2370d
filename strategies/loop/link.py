"""Talking to sites by name over Flower's grid, with a deadline, trusting no reply."""

import logging
import time
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from flwr.app import Message
from flwr.serverapp import Grid

from fedsift import limits, protocol
from fedsift.common import files
from fedsift.common.words import some
from fedsift.deploy.embedded import EmbeddedGrid
from fedsift.errors import UserError
from fedsift.protocol import Describe, Description, Refusal, Reply, Request
from fedsift.protocol.transport import Deployed, Roll, unwrap, wrap
from strategies.loop.journal import Journal

log = logging.getLogger("fedsift")
R = TypeVar("R", bound=Reply)
LARGEST_DESCRIPTION = 2**23
HELD_SECONDS = 10.0
"""Between two questions to a site whose owner has yet to approve the study."""


class Link:
    def __init__(self, grid: Grid, journal: Journal, run: str) -> None:
        self._grid, self._journal, self._run = grid, journal, run
        self._fleet = grid if isinstance(grid, Deployed) else None
        self._since: dict[int, str] = {}
        self._held: dict[int, float] = {}
        self.refused: dict[str, str] = {}
        self._presence: dict[str, object] = {}
        self._nodes: dict[str, int] = {}
        self._met: set[int] = set()
        self._deployed = False
        self.descriptions: dict[str, Description] = {}
        self.lost_stores: set[str] = set()
        self.hopeless: list[str] = []
        """Why nodes of this very process were not met. Waiting will not mend them."""

    def online(self) -> set[str]:
        """The sites that were connected at the last `meet`."""
        return set(self._nodes)

    @property
    def roll(self) -> Roll:
        return self._fleet.roll if self._fleet else Roll()

    def turn_away(self, name: str, cause: str) -> None:
        self._journal.trouble(name, "was turned away", cause)
        self._dismiss(self._nodes.pop(name), name, cause)

    def left_out(self, members: Collection[str]) -> list[dict[str, str]]:
        return left_out(self.roll, self.refused, members)

    def _dismiss(self, node: int, name: str, cause: str) -> None:
        """Tell a site why, and speak to it no more until it connects anew."""
        self._met.add(node)
        self.refused[name] = cause
        if self._deployed:
            text = f"The run goes on without this site: {cause}."[:2000]
            notice = protocol.Notice(run=self._run, outcome="refused", text=text)
            self._grid.push_messages(
                [Message(wrap(notice.pack()), node, notice.message_type, ttl=600)]
            )

    def _say_presence(self) -> None:
        here = sorted(self._nodes)
        awaited = sorted(self.roll.sites - {*here, *self.refused})
        presence = {
            "connected": here,
            "awaited": awaited,
            "left_out": self.left_out(self.roll.sites),
        }
        if self._fleet and presence != self._presence:
            self._presence = dict(presence)
            files.write_json(self._journal.out / "presence.json", presence)
            log.info("Here: %s. Awaited: %s.", some(here), some(awaited))

    def meet(self, request: Describe, seconds: float) -> list[str]:
        """Ask new nodes who they are. Only a site's first description goes in the ledger."""
        nodes = list(self._grid.get_nodes())
        registered = {node.node_id: node.name for node in nodes}
        self._deployed |= any(registered.values())
        since = {node.node_id: node.last_activated_at for node in nodes}
        self._met = {node for node in self._met if since.get(node) == self._since[node]}
        self._since = since
        self._nodes = {name: node for name, node in self._nodes.items() if node in registered}
        blob = request.pack()
        waiting = {node for node, until in self._held.items() if time.monotonic() < until}
        strangers = dict.fromkeys(sorted(set(registered) - self._met - waiting), (request, blob))
        answers = self._send(strangers, seconds)
        arrived: dict[str, int] = {}
        self.hopeless = []
        for node in strangers:
            try:
                description, size = opened(answers.get(node), Description, LARGEST_DESCRIPTION)
                check_identity(description, registered[node])
            except ValueError as error:
                known = registered[node] or f"node {node}"
                self._journal.trouble(known, "was not met", str(error))
                if (
                    (said := answers.get(node))
                    and said.has_error()
                    and said.error.code == Refusal.HELD
                ):
                    self._held[node] = time.monotonic() + HELD_SECONDS
                    continue
                if node in answers and isinstance(self._grid, EmbeddedGrid):
                    self.hopeless.append(str(error))
                if self._deployed and is_own_answer(answers.get(node)):
                    self._nodes.pop(known, None)
                    self._dismiss(node, known, str(error))
                continue
            name = description.name
            if arrived.setdefault(name, node) != node:
                raise UserError(f"Two nodes call themselves {name!r}. Give each its own name.")
            if name not in self._journal.traffic:
                self._journal.book(name, request, len(blob))
                self._journal.book(name, description, size)
            else:
                traffic = self._journal.traffic[name]
                up, down = description.spent
                traffic.unbooked = (
                    max(up + size - traffic.up, 0),
                    max(down + len(blob) - traffic.down, 0),
                )
            self._deployed |= not description.peers
            self._met.add(node)
            self._nodes[name], self.descriptions[name] = node, description
            self.refused.pop(name, None)
        self._say_presence()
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
        names = sorted(set(requests) & set(self._nodes))
        outgoing = {self._nodes[name]: (requests[name], requests[name].pack()) for name in names}
        answers = self._send(outgoing, seconds)
        replies = {}
        for name in names:
            request, blob = outgoing[self._nodes[name]]
            self._journal.book(name, request, len(blob))
            message = answers.pop(self._nodes[name], None)
            try:
                replies[name], size = opened(message, kind, largest[name])
                self._journal.book(name, replies[name], size)
            except ValueError as error:
                if message and message.has_error() and message.error.code == Refusal.NO_STORE:
                    self.lost_stores.add(name)
                    self._met.discard(self._nodes[name])
                answered = message is not None and message.has_content()
                if answered or message is None:  # bytes may have left the site all the same
                    up, down = self._journal.traffic[name].unbooked
                    self._journal.traffic[name].unbooked = (up + largest[name], down)
                    if 0 < getattr(request, "room", 0) < limits.MESSAGE_BYTES:
                        # That may be all of its budget, so ask again what it has really spent.
                        self._met.discard(self._nodes[name])
                unable = message and message.has_error() and message.error.code == Refusal.UNABLE
                if (
                    unable
                    and self._deployed
                    and isinstance(request, protocol.Sign | protocol.Enrol)
                ):
                    self.turn_away(name, str(error))
                else:
                    how = "was refused" if answered else "dropped out"
                    self._journal.trouble(name, how, str(error))
        return replies

    def _send(
        self, outgoing: Mapping[int, tuple[Request, bytes]], seconds: float
    ) -> dict[int, Message]:
        if not outgoing:
            return {}
        messages = [
            Message(wrap(blob), node, request.message_type, ttl=seconds + 60)
            for node, (request, blob) in outgoing.items()
        ]
        self._grid.push_messages(messages)
        # An error comes from the SuperLink, so a reply is matched by its message, not its sender.
        waiting = {
            message.metadata.message_id: message.metadata.dst_node_id for message in messages
        }
        answers, end, pause = {}, time.monotonic() + seconds, 0.01
        while True:
            for reply in self._grid.pull_messages(list(waiting)):
                if (node := waiting.pop(reply.metadata.reply_to_message_id, None)) is not None:
                    answers[node] = reply
                    mistake = reply.has_error() and reply.error.code == Refusal.MISTAKE
                    if mistake and not self._deployed:  # no real site may end everyone's run
                        raise UserError(reply.error.reason)
            if not waiting or time.monotonic() > end:
                for message_id in waiting:
                    if self._fleet:
                        self._fleet.abandon(message_id)
                return answers
            time.sleep(pause)
            pause = min(2 * pause, 0.2)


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


def check_identity(site: Description, registered: str) -> None:
    if site.version != protocol.VERSION:
        raise ValueError(f"it speaks protocol {site.version}; upgrade fedsift")
    if registered not in ("", site.name):
        raise ValueError(f"it gave the name {site.name!r}, which is not its key's")


def is_own_answer(message: Message | None) -> bool:
    """Whether the site itself said this, and not Flower for a site that is gone."""
    return bool(
        message and (message.has_content() or message.error.code in (Refusal.UNABLE, Refusal.HELD))
    )


def opened(message: Message | None, kind: type[R], largest: int) -> tuple[R, int]:
    """The reply and its size. Raises ValueError, saying why, if there is no valid one."""
    if message is None:
        raise ValueError("it missed the deadline")
    if message.has_error():
        reason = (message.error.reason or "").strip()
        raise ValueError("".join(filter(str.isprintable, reason[:300])).rstrip("."))
    blob = unwrap(message.content)
    if len(blob) > largest:
        raise ValueError(
            f"its reply has {len(blob):,} bytes, over the {largest:,} that can be right"
        )
    try:
        return kind.unpack(blob), len(blob)
    except ValueError:
        raise ValueError(f"its reply is not a valid {kind.__name__} record") from None
