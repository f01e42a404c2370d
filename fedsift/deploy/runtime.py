"""Running the two apps in our own process, in place of Flower's process per task.

This is the one module of a deployment that uses Flower's internals, as they are in 1.39.
"""

import hashlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
from flwr.app import Context, Error, Message
from flwr.cli.build import build_fab_from_files
from flwr.cli.install import install_from_fab
from flwr.clientapp import ClientApp
from flwr.common.constant import SubStatus
from flwr.common.serde import context_from_proto, run_from_proto
from flwr.proto import control_pb2, runtime_pb2
from flwr.proto.fab_pb2 import Fab
from flwr.serverapp import Grid
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from fedsift.protocol import Refusal

Unreachable = httpx.HTTPError


class SuperLink:
    """The Control and Runtime API of our own SuperLink, on loopback."""

    def __init__(self, port: int, authority: bytes) -> None:
        self._address, self._authority = f"127.0.0.1:{port}", authority
        self._control = ControlHttpClient.from_server_address(self._address, False, authority, [])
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
    def run(self, bundle: Mapping[str, bytes]) -> Iterator[tuple[Grid, Context]]:
        """Start a Flower run, and take its ServerApp task ourselves."""
        content = build_fab_from_files(bundle)[0]
        fab = Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)
        self._control.StartRun(control_pb2.StartRunRequest(fab=fab))
        with closing(_runtime(self._address, self._authority)) as client:
            token = _acquire(client, TaskType.SERVER_APP)
        with _alive(_runtime(self._address, self._authority, token)) as client:
            task = client.PullTaskInput(runtime_pb2.PullTaskInputRequest())
            TaskIdentity.task_id, TaskIdentity.run_id = task.task_id, task.run.run_id
            TaskIdentity.node_id = task.context.node_id
            with closing(HttpGrid(self._address, False, self._authority, token=token)) as grid:
                grid.set_run(run_from_proto(task.run))
                grid._retry_invoker.max_tries = 3  # our SuperLink, once dead, does not come back
                yield grid, context_from_proto(task.context)


class WarmRunner:
    """Answers a SuperNode's messages with the installed client app, whatever the bundle names."""

    def __init__(
        self, port: int, app: ClientApp, config: dict[str, str], code: Path | None
    ) -> None:
        """If `code` is a folder, bundles are unpacked there and can be imported from."""
        self._address, self._app, self._config, self._code = f"127.0.0.1:{port}", app, config, code
        self._client = _runtime(self._address)

    def waiting(self) -> str:
        """The token of a message to answer, or nothing."""
        try:
            return _acquire(self._client, TaskType.CLIENT_APP)
        except Unreachable:  # the SuperNode is starting or ending
            return ""

    def answer(self, token: str) -> None:
        with _alive(_runtime(self._address, token=token)) as client:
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


def _runtime(address: str, authority: bytes | None = None, token: str = "") -> RuntimeHttpClient:
    interceptors = [RuntimeTokenHttpInterceptor(token)] if token else []
    return RuntimeHttpClient.from_server_address(address, not authority, authority, interceptors)


def _acquire(client: RuntimeHttpClient, kind: TaskType) -> str:
    return client.AcquireTask(runtime_pb2.AcquireTaskRequest(supported_task_types=[kind])).token


@contextmanager
def _alive(client: RuntimeHttpClient) -> Iterator[RuntimeHttpClient]:
    heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(client))
    heartbeat.start()
    try:
        yield client
    finally:
        if heartbeat.is_running:
            heartbeat.stop()
        client.close()
