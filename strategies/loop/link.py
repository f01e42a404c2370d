"""Talking to sites by name over Flower's grid, with a deadline, trusting no reply."""

import time
from collections.abc import Mapping
from typing import TypeVar

from flwr.app import Message
from flwr.serverapp import Grid

from fedsift import limits, protocol
from fedsift.embedded import EmbeddedGrid
from fedsift.errors import UserError
from fedsift.protocol import Describe, Description, Refusal, Reply, Request
from fedsift.transport import unwrap, wrap
from strategies.loop.journal import Journal

R = TypeVar("R", bound=Reply)
_LARGEST_DESCRIPTION = 2**23


class Link:
    def __init__(self, grid: Grid, journal: Journal) -> None:
        self._grid, self._journal = grid, journal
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

    def dismiss(self, name: str) -> None:
        """Speak to a site no more, until it connects anew."""
        del self._nodes[name]

    def meet(self, request: Describe, seconds: float) -> list[str]:
        """Ask new nodes who they are. Only a site's first description goes in the ledger."""
        registered = {node.node_id: node.name for node in self._grid.get_nodes()}
        self._deployed |= any(registered.values())
        self._met &= set(registered)
        self._nodes = {name: node for name, node in self._nodes.items() if node in registered}
        blob = request.pack()
        strangers = dict.fromkeys(sorted(set(registered) - self._met), (request, blob))
        answers = self._send(strangers, seconds)
        arrived: dict[str, int] = {}
        self.hopeless = []
        for node in strangers:
            try:
                description, size = _open(answers.get(node), Description, _LARGEST_DESCRIPTION)
                if description.version != protocol.VERSION:
                    raise ValueError(f"it speaks protocol {description.version}; upgrade fedsift")
                if registered[node] not in ("", description.name):
                    self._met.add(node)
                    raise ValueError(
                        f"it gave the name {description.name!r}, which is not its key's"
                    )
            except ValueError as error:
                self._journal.trouble(registered[node] or f"node {node}", "was not met", str(error))
                if node in answers and isinstance(self._grid, EmbeddedGrid):
                    self.hopeless.append(str(error))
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
                replies[name], size = _open(message, kind, largest[name])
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
                self._journal.trouble(
                    name, "was refused" if answered else "dropped out", str(error)
                )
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
                return answers
            time.sleep(pause)
            pause = min(2 * pause, 0.2)


def _open(message: Message | None, kind: type[R], largest: int) -> tuple[R, int]:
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
