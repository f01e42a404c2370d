"""Flower's SuperLink and SuperNode as children that end when their parent does, however it ends."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

Child = subprocess.Popen[bytes]

# Variables in a child's environment: the roster's path, and the site's tickets.
ROSTER = "FEDSIFT_ROSTER"
TICKETS = "FEDSIFT_TICKETS"
TICKETS_HEADER = "fedsift-tickets"

# Why a SuperLink turns a key away.
REVOKED = "revoked"
UNKNOWN = "not on the roster"
IN_USE = "in use"
SHARED = "shared"


@contextmanager
def flower(
    command: str, home: Path, environment: Mapping[str, str], *arguments: object
) -> Iterator[Child]:
    """Run a Flower command as a child. It logs to a file, unless FLWR_LOG_LEVEL asks to see it."""
    argv = [sys.executable, "-P", "-m", "fedsift.deploy.child", command, *map(str, arguments)]
    with (home / "flower.log").open("wb") as log:
        child = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if "FLWR_LOG_LEVEL" in os.environ else log,
            env={**environment, "FLWR_HOME": str(home)},
        )
    assert child.stdin
    try:
        yield child
    finally:
        child.stdin.close()
        try:
            child.wait(10)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()


def log_tail(home: Path) -> str:
    """The last lines of a child's log, indented to follow an error message."""
    lines = (home / "flower.log").read_text(errors="replace").strip().splitlines()
    return "".join(f"\n  {line}" for line in lines[-6:])


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
