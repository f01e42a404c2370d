"""`fedsift serve`: a SuperLink that admits the roster, and the grid that reaches its sites."""

import logging
import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from flwr.app import Context

from fedsift.config.study import CLIENT_APP, SERVER_APP, Study, project_text
from fedsift.deploy import process
from fedsift.deploy.admission import Admission
from fedsift.deploy.credentials import Roster
from fedsift.deploy.runtime import FleetGrid, SuperLink, Unreachable
from fedsift.errors import RunError, UserError

log = logging.getLogger("fedsift")
T = TypeVar("T")

RESTARTS = 5
"""Of a SuperLink that stops answering, within an hour."""


def coordinate(
    credentials: Path, study: Study, listen: str | None, work: Callable[[FleetGrid, Context], T]
) -> T:
    """Do the work over a SuperLink. If that dies or hangs, start another and the work again."""
    failures: list[float] = []
    while True:
        try:
            with listening(credentials, study, listen) as (grid, context):
                return work(grid, context)
        except Unreachable as error:
            now = time.monotonic()
            failures = [*(moment for moment in failures if moment > now - 3600), now]
            if len(failures) > RESTARTS:
                raise RunError("The SuperLink keeps failing. Start again with --resume.") from error
            log.warning("The SuperLink stopped answering, and is started again.")


@contextmanager
def listening(
    credentials: Path, study: Study, listen: str | None
) -> Iterator[tuple[FleetGrid, Context]]:
    """Start a SuperLink and a Flower run on it, and yield that run's grid and context.

    Flower's own state is not kept: after a restart, sites reconnect and our files rule.
    """
    roster_file = credentials / "roster.json"
    roster = Roster.read(roster_file)
    port = process.free_port()
    if not listen:
        every_interface = "[::]" if ":" in roster.host else "0.0.0.0"
        listen = f"{every_interface}:{roster.port}"
    _check_free(listen)
    arguments = [
        *("--isolation", "process", "--enable-supernode-auth", "--fleet-api-address", listen),
        *("--host", "127.0.0.1", "--port", port, "--ssl-ca-certfile", credentials / "ca.crt"),
        *("--ssl-certfile", credentials / "server.crt"),
        *("--ssl-keyfile", credentials / "server.key"),
    ]
    environment = os.environ | {process.ROSTER: str(roster_file)}
    done = threading.Event()
    with (
        tempfile.TemporaryDirectory() as home,
        process.start("superlink", Path(home), environment, *arguments) as child,
    ):
        link = SuperLink(port, (credentials / "ca.crt").read_bytes())
        admission = Admission(credentials, link)
        if not admission.start(child):
            raise RunError(f"Cannot listen on {listen}:{process.log_tail(Path(home))}")
        try:
            with link.run(_bundle(study)) as (grid, context):
                admission.keep_current(grid, done)
                log.info("Listening on %s for %d sites.", listen, len(roster.sites))
                yield grid, context
        finally:
            done.set()


def _check_free(listen: str) -> None:
    host, _, port = listen.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise UserError(f"--listen cannot be '{listen}'. Give HOST:PORT, such as 0.0.0.0:9092.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), int(port)), family=family).close()
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0].lower()
        raise RunError(
            f"Cannot listen on {listen}: {cause}. Stop what is there, or give another --listen."
        ) from None


def _bundle(study: Study) -> dict[str, bytes]:
    """The files of the Flower app bundle. Every site gets it, so its only code is what they run."""
    modules = [name.partition(":")[0].removesuffix(".py") for name in study.site_code()]
    paths = [study.folder / f"{module}.py" for module in modules]
    contents = {path.name: path.read_bytes() for path in paths if path.is_file()}
    contents["README.md"] = b"A fedsift study.\n"
    project = project_text("", "", (SERVER_APP, CLIENT_APP), [f"/{name}" for name in contents])
    return {"pyproject.toml": project.encode(), **contents}
