"""The SuperLink and the SuperNode as children that end when their parent does, however it ends."""

import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import msgpack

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

# What a SuperNode tells its parent, and what comes with it.
CALL = "call"  # the method, its status code and the details
CODE = "code"  # a run's app bundle
MESSAGE = "message"  # a Flower message, whose reply the SuperNode now waits for
IDLE = "idle"  # nothing: that exchange is over

POLL_SECONDS = 3.0
"""From one poll of an idle SuperNode to its next. Our SuperLink holds each for as long."""


class Parent:
    """A child's end of its two pipes. Whatever else it prints goes to stderr, its log."""

    def __init__(self) -> None:
        self._pipe = os.fdopen(os.dup(1), "wb")
        self._lock = threading.Lock()
        os.dup2(2, 1)
        if "FLWR_LOG_LEVEL" not in os.environ:
            logging.disable(logging.INFO)

    def tell(self, *record: object) -> None:
        with self._lock:
            write_record(self._pipe, *record)

    def listen(self) -> Iterator[list[Any]]:
        """What the parent writes. This ends when the parent does, or is done with the child."""
        return read_records(sys.stdin.buffer)


def write_record(pipe: IO[bytes], *record: object) -> None:
    pipe.write(msgpack.packb(record))
    pipe.flush()


def read_records(pipe: IO[bytes]) -> Iterator[list[Any]]:
    """Each record as soon as it is whole, until the pipe's other end is closed."""
    unpacker = msgpack.Unpacker(max_buffer_size=0)
    while chunk := os.read(pipe.fileno(), 2**16):
        unpacker.feed(chunk)
        yield from unpacker


@contextmanager
def start(
    module: str, home: Path, environment: Mapping[str, str], *arguments: object
) -> Iterator[Child]:
    """Run a module of this package as a child. It logs to a file, unless FLWR_LOG_LEVEL is set."""
    argv = [sys.executable, "-P", "-m", f"fedsift.deploy.{module}", *map(str, arguments)]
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
        with suppress(OSError):  # it has ended with a record unread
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
