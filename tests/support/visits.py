"""A standing federation in this process, whose sites come and go as a test says."""

from itertools import count
from pathlib import Path

from flwr.app import Context, RecordDict
from flwr.proto.node_pb2 import NodeInfo

import fedsift
from client_app import app
from fedsift import protocol
from fedsift.common import files
from fedsift.deploy.embedded import EmbeddedGrid
from fedsift.protocol.transport import Roll
from server_app.catalogue import configure
from strategies.federation.members import StandingFederation
from strategies.federation.visits import VisitScheduler
from tests.support.runs import request_in


class Fleet(EmbeddedGrid):
    def __init__(self, data, out="out", **settings):
        super().__init__({})
        self.data, self.out = Path(data), Path(out)
        self.config = {key.replace("_", "-"): value for key, value in settings.items()}
        self.roll, self.online, self.clock = Roll(), {}, count(2)
        self.remembered = ()
        self.restart()

    def restart(self):
        self.online.clear()
        self._waiting.clear()
        self.federation = StandingFederation(configure(self.config), self.out)
        self.scheduler = VisitScheduler(self.federation, self)

    def get_nodes(self):
        return list(self.online.values())

    def abandon(self, message_id):
        self._waiting.pop(message_id, None)

    def connect(self, name, meddle=None, **owners):
        """Returns the list into which the site's requests go."""
        path = next(self.data.glob(f"{name}.npz"), self.data / name)
        own = {"name": name, "data": str(path), "store": str(self.store(name))}
        own |= {key.replace("_", "-"): value for key, value in owners.items()}
        number, asked = next(self.clock), []

        def node(message):
            asked.append(request_in(message))
            reply = app(message, Context(0, number, own, RecordDict(), {}))
            return meddle(asked[-1], reply) if meddle else reply

        if name not in self.roll.sites:
            self.roll = self.roll._replace(sites=self.roll.sites | {name})
        self.nodes[number] = node
        self.online[name] = NodeInfo(node_id=number, name=name, last_activated_at=str(number))
        return asked

    def visit(self, *names, **options):
        """One after the other. Returns the last one's requests."""
        for name in names:
            asked = self.connect(name, **options)
            while self.scheduler.poll():
                pass
            del self.online[name]
            assert isinstance(asked[-1], protocol.Notice)
        return asked

    def erase(self, name):
        sites, revoked, erasures = self.roll[:3]
        self.roll = Roll(sites - {name}, revoked | {name}, (*erasures, (name, "today")))
        self.scheduler.poll()

    def store(self, name):
        return self.out.with_name(f"{self.out.name}-stores") / name

    def model(self, name):
        return fedsift.load(self.store(name) / "model")

    @property
    def summary(self):
        return files.read_json(self.out / "summary.json")
