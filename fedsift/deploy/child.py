"""Runs `flower-superlink` or `flower-supernode`, with the changes that bad links call for.

This and `runtime.py` are the modules of a deployment that use Flower's internals, as of 1.39.
"""

import json
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import grpc
from flwr.supercore.corestate.in_memory_corestate import InMemoryCoreState

from fedsift.deploy.process import IN_USE, REVOKED, ROSTER, STORE_ID, UNKNOWN

EAGER = (0.15, 0.3, 0.6, 1.0)
"""Seconds between the polls that follow an exchange. Then Flower's own 3 take over."""
_STORE_HEADER = "fedsift-store"


class Witness(grpc.UnaryUnaryClientInterceptor):  # type: ignore[misc]
    """Tells the parent how each of a SuperNode's calls went, as a line of JSON."""

    def __init__(self, report: int) -> None:
        self._report, self._pauses = report, iter(EAGER)
        self.node, self.channel = 0, None

    def intercept_unary_unary(self, call: Callable[..., Any], details: Any, request: Any) -> Any:
        name = details.method.rpartition("/")[2]
        if name == "ActivateNode":
            details = details._replace(metadata=[(_STORE_HEADER, os.environ[STORE_ID])])
        elif name == "SendNodeHeartbeat":  # its own 5 s are too few behind an upload
            details = details._replace(timeout=60)
        outcome = call(details, request)
        while name == "PullMessages" and not (
            outcome.exception() or outcome.result().messages_list
        ):
            if (pause := next(self._pauses, None)) is None:
                break
            time.sleep(pause)
            outcome = call(details, request)
        if name not in ("PullMessages", "SendNodeHeartbeat"):
            self._pauses = iter(EAGER)
        if name == "ActivateNode" and not outcome.exception():
            self.node = outcome.result().node_id
        event = [name, outcome.code().name, (outcome.details() or "")[:1000]]
        os.write(self._report, json.dumps(event).encode() + b"\n")
        return outcome

    def sign_off(self) -> None:
        from flwr.proto.fleet_pb2 import DeactivateNodeRequest
        from flwr.proto.fleet_pb2_grpc import FleetStub

        if self.node:
            with suppress(grpc.RpcError, OSError):
                stub = FleetStub(self.channel)
                stub.DeactivateNode(DeactivateNodeRequest(node_id=self.node), timeout=3)


def _watch_supernode(report: int) -> Callable[[], None]:
    from flwr.client.grpc_rere_client import connection

    witness, create = Witness(report), vars(connection)["create_channel"]

    def watched(interceptors: list[Any], **options: Any) -> Any:
        witness.channel = create(interceptors=[witness, *interceptors], **options)
        return witness.channel

    vars(connection)["create_channel"] = watched
    return witness.sign_off


def _explain_refusals(roster_file: Path) -> None:
    """Flower gives one answer to a key that is revoked, unknown, or still held by a dead process.

    The same store may take its own place over, since its lock shows that process to be gone.
    """
    from flwr.server.superlink.fleet.grpc_rere.fleet_servicer import FleetServicer
    from flwr.supercore.error import FlowerError

    activate = FleetServicer.ActivateNode
    stores: dict[int | None, str | None] = {}

    def explained(servicer: Any, request: Any, context: Any) -> Any:
        state, key = servicer.state_factory.state(), request.public_key
        node = state.get_node_id_by_public_key(key)
        store = dict(context.invocation_metadata()).get(_STORE_HEADER)
        if node and store and stores.get(node) == store:
            state.deactivate_node(node)
        with suppress(FlowerError):
            response = activate(servicer, request, context)
            stores[node] = store
            return response
        roster, text = json.loads(roster_file.read_bytes()), key.decode(errors="replace")
        if text in roster["sites"].values():  # and perhaps not registered yet
            context.abort(grpc.StatusCode.UNAVAILABLE, IN_USE if node else "starting")
        revoked = any(each["key"] == text for each in roster.get("removed", ()))
        return context.abort(grpc.StatusCode.FAILED_PRECONDITION, REVOKED if revoked else UNKNOWN)

    FleetServicer.ActivateNode = explained  # type: ignore[method-assign,assignment]


def main() -> None:
    report = os.dup(1)
    os.dup2(2, 1)
    if "FLWR_LOG_LEVEL" not in os.environ:
        logging.disable(logging.INFO)
    del sys.argv[0]
    # Tasks run in our parent, and we end with it. So none need expire, as it would in a pause.
    InMemoryCoreState._cleanup_expired_task_tokens_locked = lambda self: None  # type: ignore[method-assign]
    sign_off = _watch_supernode(report) if sys.argv[0] == "flower-supernode" else lambda: None
    if sys.argv[0] == "flower-superlink":
        _explain_refusals(Path(os.environ[ROSTER]))

    def end_with_parent() -> None:
        while os.read(sys.stdin.fileno(), 1):  # the pipe closes with the parent
            pass
        sign_off()
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        entry_points(group="console_scripts")[sys.argv[0]].load()()
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # Flower's other threads would keep the process alive, and deaf


if __name__ == "__main__":
    main()
