"""Running the server app in our own process, in place of Flower's process per task.

This, `superlink.py` and `supernode.py` use Flower's internals, as of 1.39.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

import httpx
from flwr.app import Context, Message
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import ErrorCode
from flwr.common.serde import context_from_proto, message_from_proto, run_from_proto
from flwr.proto import control_pb2, message_pb2, runtime_pb2
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid

from fedsift.protocol.transport import Erased, Roll

Unreachable = httpx.HTTPError


class _PartialReply(NamedTuple):
    """A reply that has been announced, and whose objects are still being uploaded."""

    header: message_pb2.Message
    missing_ids: list[str]
    """A stack: the next object to fetch is the last."""
    objects: dict[str, bytes]


class FleetGrid(HttpGrid):
    """A grid that returns the replies that are whole, where Flower's waits for all announced."""

    def __init__(self, address: str, authority: bytes, token: str) -> None:
        super().__init__(address, False, authority, token=token)
        self._retry_invoker.max_tries = 3  # our SuperLink, once dead, does not come back
        with _without_proxies():
            self._connect()
        self._partial_replies: dict[str, _PartialReply] = {}
        """By the id of the message that each one answers."""
        self.roll = Roll()
        self.remembered: tuple[Erased, ...] = ()

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        message_ids = list(message_ids)
        self._pull_headers(message_ids)
        replies = []
        for message_id in message_ids:
            if message_id in self._partial_replies and (reply := self._pull_objects(message_id)):
                replies.append(reply)
        return replies

    def abandon(self, message_id: str) -> None:
        """Free a message that is no longer wanted, and whatever has come of its reply."""
        self._pull_headers([message_id])
        if partial := self._partial_replies.pop(message_id, None):
            self._free(partial.header.metadata.message_id)
        self._free(message_id)

    def _pull_headers(self, message_ids: list[str]) -> None:
        """Start a partial reply for each of these messages whose reply is newly announced."""
        unanswered = [
            message_id for message_id in message_ids if message_id not in self._partial_replies
        ]
        if not unanswered:
            return
        request = runtime_pb2.PullAppMessagesRequest(message_ids=unanswered)
        response = self._runtime_client.PullMessages(request)
        for header, tree in zip(response.messages_list, response.message_object_trees, strict=True):
            object_ids = list(dict.fromkeys(node.object_id for node in iterate_object_tree(tree)))
            partial = _PartialReply(header, object_ids[::-1], {})
            self._partial_replies[header.metadata.reply_to_message_id] = partial

    def _pull_objects(self, message_id: str) -> Message | None:
        """Fetch what has arrived of a reply, and return it once it is whole.

        An upload that broke off gives an error reply.
        """
        header, missing_ids, objects = self._partial_replies[message_id]
        while missing_ids:
            request = message_pb2.PullObjectRequest(
                node=self.node, run_id=self.run.run_id, object_id=missing_ids[-1]
            )
            response = self._runtime_client.PullObject(request)
            if not response.object_found:
                break
            if not response.object_available:
                return None
            objects[missing_ids.pop()] = response.object_content
        self.abandon(message_id)
        with suppress(Exception):  # an object never came, or the site sent nonsense
            message = inflate_object_from_contents(header.metadata.message_id, objects)
            if isinstance(message, Message) and message.metadata.reply_to_message_id == message_id:
                return message
        header.ClearField("content")
        header.error.code = ErrorCode.REPLY_MESSAGE_UNAVAILABLE
        header.error.reason = "its upload broke off"
        return message_from_proto(header)

    def _free(self, object_id: str) -> None:
        self._runtime_client.ConfirmMessageReceived(
            message_pb2.ConfirmMessageReceivedRequest(
                node=self.node, run_id=self.run.run_id, message_object_id=object_id
            )
        )


class SuperLink:
    """The Control and Runtime API of our own SuperLink, on loopback."""

    def __init__(self, port: int, authority: bytes) -> None:
        self._address = f"127.0.0.1:{port}"
        self._authority = authority
        with _without_proxies():
            self._control = ControlHttpClient.from_server_address(
                self._address, False, authority, []
            )
        self._node_ids: dict[tuple[str, str], int] = {}
        """By each registered site's name and key."""

    def admit_only(self, roster: Mapping[str, str]) -> None:
        """Register each site's key under its name, and drop every other key."""
        for name, key in set(self._node_ids) - set(roster.items()):
            self._control.UnregisterNode(
                control_pb2.UnregisterNodeRequest(node_id=self._node_ids[name, key])
            )
            del self._node_ids[name, key]
        for name, key in set(roster.items()) - set(self._node_ids):
            request = control_pb2.RegisterNodeRequest(public_key=key.encode(), name=name)
            self._node_ids[name, key] = self._control.RegisterNode(request).node_id

    @contextmanager
    def run(self, bundle: Mapping[str, bytes]) -> Iterator[tuple[FleetGrid, Context]]:
        """Start a Flower run, and take its ServerApp task ourselves."""
        content = build_fab_from_files(bundle)[0]
        fab = Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)
        self._control.StartRun(control_pb2.StartRunRequest(fab=fab))
        request = runtime_pb2.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
        with closing(_connect_runtime(self._address, self._authority)) as client:
            token = client.AcquireTask(request).token
        with closing(_connect_runtime(self._address, self._authority, token)) as client:
            task = client.PullTaskInput(runtime_pb2.PullTaskInputRequest())
        TaskIdentity.task_id = task.task_id
        TaskIdentity.run_id = task.run.run_id
        TaskIdentity.node_id = task.context.node_id
        with closing(FleetGrid(self._address, self._authority, token)) as grid:
            grid.set_run(run_from_proto(task.run))
            yield grid, context_from_proto(task.context)


@contextmanager
def _without_proxies() -> Iterator[None]:
    """Switch proxies off while a Flower HTTP client is made. It would use them even on loopback."""
    previous = os.environ.get("no_proxy")
    os.environ["no_proxy"] = "*"
    try:
        yield
    finally:
        if previous is None:
            del os.environ["no_proxy"]
        else:
            os.environ["no_proxy"] = previous


def _connect_runtime(address: str, authority: bytes, token: str = "") -> RuntimeHttpClient:
    interceptors = [RuntimeTokenHttpInterceptor(token)] if token else []
    with _without_proxies():
        return RuntimeHttpClient.from_server_address(address, False, authority, interceptors)
