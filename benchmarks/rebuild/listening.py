"""Running sites against a coordinator that keeps every message."""

import logging
from collections.abc import Callable, Mapping
from itertools import count
from pathlib import Path
from typing import NamedTuple

from flwr.app import Context, Message, RecordDict
from flwr.proto.node_pb2 import NodeInfo

from client_app import app
from client_app.home import deployed_home
from client_app.site import Site
from fedsift import protocol
from fedsift.config.settings import Config
from fedsift.deploy.embedded import EmbeddedGrid, run_embedded
from fedsift.protocol.transport import Erased, Roll, unwrap
from server_app.catalogue import configure
from strategies.federation.members import StandingFederation
from strategies.federation.visits import VisitScheduler

_REPLIES: dict[type[protocol.Request], type[protocol.Reply]] = {
    protocol.Describe: protocol.Description,
    protocol.Compute: protocol.Summand,
    protocol.Sign: protocol.Signatures,
}
"""The others hold counts and losses of a site's whole model."""


class Heard(NamedTuple):
    request: protocol.Request
    reply: protocol.Reply


class Listener(EmbeddedGrid):
    """Deployed sites, of which the first is listened to. They can run together, or visit."""

    def __init__(self, sites: Mapping[str, Path], folder: Path, config: Config) -> None:
        logging.getLogger("fedsift").setLevel(logging.ERROR)
        self.victim, self._folder, self._config = next(iter(sites)), folder, config
        self._owners: dict[str, Config] = {
            name: {
                "name": name,
                "data": str(path),
                "store": str(folder / "stores" / name),
                "min-class-size": config.get("min-class-size", 3),
            }
            for name, path in sites.items()
        }
        self.heard: list[Heard] = []
        self._online: list[NodeInfo] = []
        self._clock = count(1)
        self._scheduler: VisitScheduler | None = None
        self.roll = Roll(frozenset(sites))
        self.remembered: tuple[Erased, ...] = ()
        super().__init__({})

    def run_together(self) -> None:
        nodes = {index + 2: self._node(name) for index, name in enumerate(self._owners)}
        config: Config = {**self._config, "out": str(self._folder / "out"), "sites": len(nodes)}
        run_embedded(config, EmbeddedGrid(nodes), "server_app:app")

    def visit(self, name: str) -> None:
        if self._scheduler is None:
            federation = StandingFederation(configure(self._config), self._folder / "out")
            self._scheduler = VisitScheduler(federation, self)
        node = next(self._clock)
        self.nodes[node] = self._node(name)
        self._online = [NodeInfo(node_id=node, name=name, last_activated_at=str(node))]
        while self._scheduler.poll():
            pass

    def site(self) -> Site:
        """The victim as it stands, for the truth to measure against."""
        return Site.from_store(deployed_home(self._owners[self.victim]), self.heard[-1].request.run)

    def get_nodes(self) -> list[NodeInfo]:
        return self._online

    def abandon(self, message_id: str) -> None:
        self._waiting.pop(message_id, None)

    def _node(self, name: str) -> Callable[[Message], Message | None]:
        def answer(message: Message) -> Message:
            reply = app(message, Context(0, 0, {**self._owners[name]}, RecordDict(), {}))
            for asked, answered in _REPLIES.items():
                if name == self.victim and asked.message_type == message.metadata.message_type:
                    request = asked.unpack(unwrap(message.content))
                    self.heard.append(Heard(request, answered.unpack(unwrap(reply.content))))
            return reply

        return answer
