"""Running the two apps in our own process, in place of Flower's process per task.

This and `child.py` are the modules of a deployment that use Flower's internals, as of 1.39.
"""

import hashlib
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx
from flwr.app import Context, Error, Message
from flwr.cli.build import build_fab_from_files
from flwr.cli.install import install_from_fab
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode, SubStatus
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
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from fedsift.protocol import Refusal
from fedsift.protocol.transport import Roll

Unreachable = httpx.HTTPError


class _Arriving(NamedTuple):
    head: message_pb2.Message
    missing: list[str]
    pieces: dict[str, bytes]


class FleetGrid(HttpGrid):
    """Flower's grid waits until every announced reply is whole. This one takes what has come."""

    def __init__(self, address: str, authority: bytes, token: str) -> None:
        super().__init__(address, False, authority, token=token)
        self._retry_invoker.max_tries = 3  # our SuperLink, once dead, does not come back
        with _direct():
            self._connect()
        self._arriving: dict[str, _Arriving] = {}
        self.roll = Roll()

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        wanted = list(message_ids)
        self._announce([each for each in wanted if each not in self._arriving])
        return [m for each in wanted if each in self._arriving and (m := self._advance(each))]

    def abandon(self, message_id: str) -> None:
        if message_id not in self._arriving:
            self._announce([message_id])
        if arriving := self._arriving.pop(message_id, None):
            self._free(arriving.head.metadata.message_id)
        self._free(message_id)

    def _announce(self, message_ids: list[str]) -> None:
        if message_ids:
            request = runtime_pb2.PullAppMessagesRequest(message_ids=message_ids)
            found = self._runtime_client.PullMessages(request)
            for head, tree in zip(found.messages_list, found.message_object_trees, strict=True):
                missing = list(dict.fromkeys(t.object_id for t in iterate_object_tree(tree)))
                arriving = _Arriving(head, missing[::-1], {})
                self._arriving[head.metadata.reply_to_message_id] = arriving

    def _advance(self, message_id: str) -> Message | None:
        head, missing, pieces = self._arriving[message_id]
        while missing:
            request = message_pb2.PullObjectRequest(
                node=self.node, run_id=self.run.run_id, object_id=missing[-1]
            )
            found = self._runtime_client.PullObject(request)
            if not found.object_found:
                break
            if not found.object_available:
                return None
            pieces[missing.pop()] = found.object_content
        self.abandon(message_id)
        try:
            message = inflate_object_from_contents(head.metadata.message_id, pieces)
            if isinstance(message, Message) and message.metadata.reply_to_message_id == message_id:
                return message
        except Exception:  # a piece never came, or the site sent nonsense
            pass
        head.ClearField("content")
        head.error.code = ErrorCode.REPLY_MESSAGE_UNAVAILABLE
        head.error.reason = "its upload broke off"
        return message_from_proto(head)

    def _free(self, object_id: str) -> None:
        self._runtime_client.ConfirmMessageReceived(
            message_pb2.ConfirmMessageReceivedRequest(
                node=self.node, run_id=self.run.run_id, message_object_id=object_id
            )
        )


class SuperLink:
    """The Control and Runtime API of our own SuperLink, on loopback."""

    def __init__(self, port: int, authority: bytes) -> None:
        self._address, self._authority = f"127.0.0.1:{port}", authority
        with _direct():
            self._control = ControlHttpClient.from_server_address(
                self._address, False, authority, []
            )
        self._nodes: dict[tuple[str, str], int] = {}

    def admit_only(self, roster: Mapping[str, str]) -> None:
        """Register each site's key under its name, and drop every other key."""
        for entry in set(self._nodes) - set(roster.items()):
            self._control.UnregisterNode(
                control_pb2.UnregisterNodeRequest(node_id=self._nodes[entry])
            )
            del self._nodes[entry]
        for name, key in set(roster.items()) - set(self._nodes):
            request = control_pb2.RegisterNodeRequest(public_key=key.encode(), name=name)
            self._nodes[name, key] = self._control.RegisterNode(request).node_id

    @contextmanager
    def run(self, bundle: Mapping[str, bytes]) -> Iterator[tuple[FleetGrid, Context]]:
        """Start a Flower run, and take its ServerApp task ourselves."""
        content = build_fab_from_files(bundle)[0]
        fab = Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)
        self._control.StartRun(control_pb2.StartRunRequest(fab=fab))
        with closing(_runtime(self._address, self._authority)) as client:
            token = _acquire(client, TaskType.SERVER_APP)
        with closing(_runtime(self._address, self._authority, token)) as client:
            task = client.PullTaskInput(runtime_pb2.PullTaskInputRequest())
        TaskIdentity.task_id, TaskIdentity.run_id = task.task_id, task.run.run_id
        TaskIdentity.node_id = task.context.node_id
        with closing(FleetGrid(self._address, self._authority, token)) as grid:
            grid.set_run(run_from_proto(task.run))
            yield grid, context_from_proto(task.context)


class WarmRunner:
    """Answers a SuperNode's messages with the installed client app, whatever the bundle names."""

    def __init__(
        self, port: int, app: ClientApp, config: dict[str, str], code: Path | None
    ) -> None:
        """If `code` is a folder, bundles are unpacked there and can be imported from."""
        self.port, self._app, self._config, self._code = port, app, config, code
        self._address = f"127.0.0.1:{port}"
        self._client = _runtime(self._address)

    def answer(self) -> Message:
        """Answer the message that the SuperNode holds, and return it."""
        end = time.monotonic() + 10
        while not (token := _acquire(self._client, TaskType.CLIENT_APP)):
            if time.monotonic() > end:
                raise RuntimeError("The SuperNode holds no message.")
            time.sleep(0.05)
        with closing(_runtime(self._address, token=token)) as client:
            message, context, _, fab = pull_task_input(client)
            if self._code:
                folder = str(install_from_fab(fab.content, self._code, skip_prompt=True))
                sys.path += [folder] * (folder not in sys.path)
            own = Context(context.run_id, context.node_id, {**self._config}, context.state, {})
            try:
                reply = self._app(message, own)
            except ValueError:
                reply = Message(Error(int(Refusal.UNABLE), "unknown request"), reply_to=message)
            push_message(client, reply, context)
            push_task_output(client, context, SubStatus.COMPLETED, "")
        return message


@contextmanager
def _direct() -> Iterator[None]:
    """Flower's HTTP clients read the proxy variables when they are made, even for loopback."""
    before = os.environ.get("no_proxy")
    os.environ.update(no_proxy="*")
    try:
        yield
    finally:
        os.environ.pop("no_proxy") if before is None else os.environ.update(no_proxy=before)


def _runtime(address: str, authority: bytes | None = None, token: str = "") -> RuntimeHttpClient:
    interceptors = [RuntimeTokenHttpInterceptor(token)] if token else []
    with _direct():
        return RuntimeHttpClient.from_server_address(
            address, not authority, authority, interceptors
        )


def _acquire(client: RuntimeHttpClient, kind: TaskType) -> str:
    return client.AcquireTask(runtime_pb2.AcquireTaskRequest(supported_task_types=[kind])).token
