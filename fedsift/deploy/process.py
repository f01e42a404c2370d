"""Flower's SuperLink and SuperNode as children that end when their parent does, however it ends."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path


@contextmanager
def flower(command: str, home: Path, *arguments: object) -> Iterator["subprocess.Popen[bytes]"]:
    environment = os.environ | {"FLWR_HOME": str(home)}
    line = [sys.executable, "-P", "-m", __name__, command, *map(str, arguments)]
    child = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=sys.__stderr__, env=environment)
    try:
        yield child
    finally:
        try:
            child.communicate(timeout=15)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _end_with_parent() -> None:
    """A SuperNode that is told to stop signs off, so its site can rejoin at once."""
    while os.read(sys.stdin.fileno(), 1):  # the pipe closes with the parent
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    threading.Event().wait(10)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if "FLWR_LOG_LEVEL" not in os.environ:
        logging.disable(logging.INFO)
    del sys.argv[0]
    try:
        entry_points(group="console_scripts")[sys.argv[0]].load()()
    except Exception:  # Flower's other threads would keep the process alive, and deaf
        traceback.print_exc()
        os._exit(1)
