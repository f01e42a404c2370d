"""A site's SuperNode: a child that carries messages between the Fleet API and its parent.

It makes the calls of `flower-supernode`, and lacks that one's task store and HTTP server, which
take seconds to start. As a process of its own it beats while its parent computes, and signs off
when that is killed.

This, `superlink.py` and `runtime.py` use Flower's internals, as of 1.39.
"""

import logging
import os
import queue
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import grpc
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.client.grpc_rere_client.node_auth_client_interceptor import NodeAuthClientInterceptor
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fab_pb2, fleet_pb2, heartbeat_pb2, message_pb2, run_pb2
from flwr.proto.fleet_pb2_grpc import FleetStub
from flwr.proto.node_pb2 import Node
from flwr.supercore.grpc import create_channel
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable import inflatable_protobuf_utils as object_calls
from flwr.supercore.inflatable import inflatable_utils as transfers
from flwr.supercore.primitives.asymmetric import public_key_to_bytes

from fedsift.deploy import process

log = logging.getLogger("flwr")

_HEARTBEAT_SECONDS = 20.0
"""The SuperLink gives a node up after 60 s without one."""
_HEARTBEAT_TIMEOUT = 60.0
"""A heartbeat may have to queue behind an upload."""
_PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)


class SuperNode:
    def __init__(self, address: str, folder: Path, parent: process.Parent) -> None:
        """`folder` is the site's bundle."""
        key = _read_key(folder / "site.key")
        signer = NodeAuthClientInterceptor(key, key.public_key())
        authority = (folder / "ca.crt").read_bytes()
        self._stub = FleetStub(create_channel(address, False, authority, interceptors=[signer]))
        self._public_key = public_key_to_bytes(key.public_key())
        self._parent = parent
        self._node = Node()
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def run(self, tickets: str, takes_code: bool) -> NoReturn:
        """Hand each message to the parent and send its reply, one at a time."""
        threading.Thread(target=self._listen, daemon=True).start()
        self._activate(tickets)
        threading.Thread(target=self._beat, daemon=True).start()
        known_run = None
        while True:
            run_id, tree = self._await_message()
            if takes_code and run_id != known_run:
                self._parent.tell(process.CODE, self._pull_code(run_id))
                known_run = run_id
            try:
                message = self._pull(run_id, tree)
                self._parent.tell(process.MESSAGE, message_to_proto(message).SerializeToString())
                reply = message_pb2.Message.FromString(self._replies.get())
                self._push(message_from_proto(reply))
            except (transfers.ObjectPullError, transfers.ObjectPushError) as error:
                log.warning("The coordinator no longer waits for this reply: %s", error)
            self._parent.tell(process.IDLE)

    def leave(self) -> NoReturn:
        """Sign off, if the SuperLink can still be reached, and end the process."""
        if self._node.node_id:
            request = fleet_pb2.DeactivateNodeRequest(node_id=self._node.node_id)
            with suppress(grpc.RpcError):
                self._stub.DeactivateNode(request, timeout=3)
        os._exit(0)

    def _listen(self) -> None:
        for (reply,) in self._parent.listen():
            self._replies.put(reply)
        self.leave()

    def _activate(self, tickets: str) -> None:
        request = fleet_pb2.ActivateNodeRequest(
            public_key=self._public_key, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL
        )
        response = self._call("ActivateNode", request, metadata=[(process.TICKETS_HEADER, tickets)])
        self._node.node_id = response.node_id

    def _beat(self) -> NoReturn:
        request = heartbeat_pb2.SendNodeHeartbeatRequest(
            node=self._node, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL
        )
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            with suppress(grpc.RpcError):  # the next poll is refused for the same cause
                self._call("SendNodeHeartbeat", request, timeout=_HEARTBEAT_TIMEOUT)

    def _await_message(self) -> tuple[int, message_pb2.ObjectTree]:
        """The next message's run and objects. The pause is for a SuperLink that holds no polls."""
        while True:
            next_poll = time.monotonic() + process.POLL_SECONDS
            response = self._call("PullMessages", fleet_pb2.PullMessagesRequest(node=self._node))
            if response.messages_list:
                return response.messages_list[0].metadata.run_id, response.message_object_trees[0]
            time.sleep(max(0, next_poll - time.monotonic()))

    def _pull_code(self, run_id: int) -> bytes:
        """The run's app bundle."""
        run = self._call("GetRun", run_pb2.GetRunRequest(node=self._node, run_id=run_id)).run
        request = fab_pb2.GetFabRequest(node=self._node, hash_str=run.fab_hash, run_id=run_id)
        return self._call("GetFab", request).fab.content

    def _pull(self, run_id: int, tree: message_pb2.ObjectTree) -> Message:
        pull = object_calls.make_pull_object_fn_protobuf(
            partial(self._call, "PullObject"), self._node, run_id
        )
        confirm = object_calls.make_confirm_message_received_fn_protobuf(
            partial(self._call, "ConfirmMessageReceived"), self._node, run_id
        )
        message = transfers.pull_and_inflate_object_from_tree(
            tree, pull, confirm, return_type=Message
        )
        vars(message.metadata)["_message_id"] = tree.object_id
        return message

    def _push(self, reply: Message) -> None:
        with objects.no_object_id_recompute():
            vars(reply.metadata)["_message_id"] = reply.object_id
            request = fleet_pb2.PushMessagesRequest(
                node=self._node,
                messages_list=[message_to_proto(remove_content_from_message(reply))],
                message_object_trees=[objects.get_object_tree(reply)],
            )
            response = self._call("PushMessages", request)
            push = object_calls.make_push_object_fn_protobuf(
                partial(self._call, "PushObject"),
                self._node,
                reply.metadata.run_id,
                response.session_id,
            )
            wanted = set(response.objects_to_push)
            transfers.push_objects(
                objects.get_all_nested_objects(reply), push, object_ids_to_push=wanted
            )

    def _call(self, method: str, request: Any, **options: Any) -> Any:
        """Make a call, and again while the link is down. The parent hears how each one went."""
        pause = 0.25
        while True:
            try:
                response = getattr(self._stub, method)(request, **options)
            except grpc.RpcError as error:
                self._report(method, error.code().name, error.details() or "")
                if error.code() not in _PASSING:
                    raise
            else:
                self._report(method, "OK", "")
                return response
            time.sleep(pause)
            pause = min(2 * pause, process.POLL_SECONDS)

    def _report(self, method: str, code: str, details: str) -> None:
        log.info("%s: %s %s", method, code, details)
        self._parent.tell(process.CALL, method, code, details[:1000])


def _read_key(path: Path) -> ec.EllipticCurvePrivateKey:
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key = load_ssh_private_key(path.read_bytes(), None)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return key
    sys.exit(f"{path} is not a site's private key.")


def main() -> None:
    """The arguments are the coordinator's address, the bundle, and whether to fetch code."""
    address, folder, takes_code = sys.argv[1:]
    node = SuperNode(address, Path(folder), process.Parent())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        node.run(os.environ[process.TICKETS], takes_code == "True")
    except BaseException:
        traceback.print_exc()
    finally:
        node.leave()


if __name__ == "__main__":
    main()
