"""Both apps in one process, joined by a small Grid that passes serialised messages."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count

from flwr.app import Context, Message, RecordDict
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedsift.common.references import resolve
from fedsift.config.settings import Config, Settings
from fedsift.data.federation import open_federation

Node = Callable[[Message], Message | None]
"""Answers a message, or stays silent."""
_COORDINATOR = 1


class EmbeddedGrid(Grid):
    def __init__(self, nodes: dict[int, Node]) -> None:
        TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = 0, 0, _COORDINATOR
        self.nodes = nodes
        self._run = Run.create_empty(0)
        self._numbers = count()
        self._waiting: dict[str, Message] = {}

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return list(self.nodes)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            ids.append(str(next(self._numbers)))
            vars(message.metadata)["_message_id"] = ids[-1]
            message.metadata.ttl = 1e9  # sites take turns here, so a queue is not lateness
            self._waiting[ids[-1]] = message
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        replies = []
        for message_id in list(message_ids):
            if message := self._waiting.pop(message_id, None):
                node = self.nodes[message.metadata.dst_node_id]
                if reply := node(_serialised(message)):
                    replies.append(_serialised(reply))
        return replies

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))


def simulated_nodes(config: Config, app: str, owners: Sequence[Config] = ()) -> dict[int, Node]:
    """A node for each site in the data. `owners` adds to the first nodes' configs."""
    client = resolve(app)
    sites = len(open_federation(Settings.of(config)).names)

    def node(index: int) -> Node:
        node_config: Config = {"partition-id": index, "num-partitions": sites}
        if index < len(owners):
            node_config |= owners[index]
        context = Context(0, _COORDINATOR + 1 + index, node_config, RecordDict(), config)
        return lambda message: client(message, context)

    return {_COORDINATOR + 1 + index: node(index) for index in range(sites)}


def run_embedded(config: Config, grid: Grid, app: str) -> None:
    resolve(app)(grid, Context(0, _COORDINATOR, {}, RecordDict(), config))


def _serialised(message: Message) -> Message:
    if message.has_content():
        message.content = recorddict_from_proto(recorddict_to_proto(message.content))
    return message
