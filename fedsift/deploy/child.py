"""Runs `flower-superlink` or `flower-supernode`, with the changes that bad links call for.

This, `superlink.py` and `runtime.py` use Flower's internals, as of 1.39.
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

from fedsift.deploy.process import ROSTER, TICKETS, TICKETS_HEADER

_POLL_PAUSES = (0.15, 0.3, 0.6, 1.0)
"""Seconds between the polls that follow an exchange. Then Flower's own 3 take over."""


class _CallReporter(grpc.UnaryUnaryClientInterceptor):  # type: ignore[misc]
    """Tells the parent how each of a SuperNode's calls went, as a line of JSON."""

    def __init__(self, parent_fd: int) -> None:
        self._parent_fd = parent_fd
        self._pauses = iter(_POLL_PAUSES)
        self._node_id = 0
        self.channel = None

    def intercept_unary_unary(self, call: Callable[..., Any], details: Any, request: Any) -> Any:
        method = details.method.rpartition("/")[2]
        if method == "ActivateNode":
            details = details._replace(metadata=[(TICKETS_HEADER, os.environ[TICKETS])])
        elif method == "SendNodeHeartbeat":  # its own 5 s are too few behind an upload
            details = details._replace(timeout=60)
        outcome = call(details, request)
        if method == "PullMessages":
            while not outcome.exception() and not outcome.result().messages_list:
                pause = next(self._pauses, None)
                if pause is None:
                    break
                time.sleep(pause)
                outcome = call(details, request)
        elif method != "SendNodeHeartbeat":
            self._pauses = iter(_POLL_PAUSES)
        if method == "ActivateNode" and not outcome.exception():
            self._node_id = outcome.result().node_id
        event = [method, outcome.code().name, (outcome.details() or "")[:1000]]
        os.write(self._parent_fd, json.dumps(event).encode() + b"\n")
        return outcome

    def sign_off(self) -> None:
        """Tell the SuperLink that this node is leaving, if it can still be reached."""
        from flwr.proto.fleet_pb2 import DeactivateNodeRequest
        from flwr.proto.fleet_pb2_grpc import FleetStub

        if self._node_id:
            with suppress(grpc.RpcError, OSError):
                stub = FleetStub(self.channel)
                stub.DeactivateNode(DeactivateNodeRequest(node_id=self._node_id), timeout=3)


def _report_calls(parent_fd: int) -> _CallReporter:
    """Patch the SuperNode so that its gRPC channel goes through a `_CallReporter`."""
    from flwr.client.grpc_rere_client import connection

    reporter = _CallReporter(parent_fd)
    create_channel = vars(connection)["create_channel"]

    def create_reporting_channel(interceptors: list[Any], **options: Any) -> Any:
        reporter.channel = create_channel(interceptors=[reporter, *interceptors], **options)
        return reporter.channel

    vars(connection)["create_channel"] = create_reporting_channel
    return reporter


def main() -> None:
    """Run the Flower command that the arguments name, until the parent closes stdin."""
    parent_fd = os.dup(1)
    os.dup2(2, 1)  # stdout is for the parent alone, so whatever Flower prints goes to stderr
    if "FLWR_LOG_LEVEL" not in os.environ:
        logging.disable(logging.INFO)
    del sys.argv[0]
    command = sys.argv[0]
    # Tasks run in our parent, and we end with it. So none need expire, as it would in a pause.
    InMemoryCoreState._cleanup_expired_task_tokens_locked = lambda self: None  # type: ignore[method-assign]
    reporter = None
    if command == "flower-supernode":
        reporter = _report_calls(parent_fd)
    elif command == "flower-superlink":
        from fedsift.deploy import superlink

        superlink.guard_activation(Path(os.environ[ROSTER]), parent_fd)
        superlink.mend_state()

    def end_with_parent() -> None:
        while os.read(sys.stdin.fileno(), 1):  # the pipe closes with the parent
            pass
        if reporter:
            reporter.sign_off()
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        run_command = entry_points(group="console_scripts")[command].load()
        run_command()
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # Flower's other threads would keep the process alive, and deaf


if __name__ == "__main__":
    main()
