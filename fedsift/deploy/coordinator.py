"""`fedsift serve`: a SuperLink that admits the roster, and the grid that reaches its sites."""

import logging
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flwr.app import Context

from fedsift.config.study import CLIENT_APP, SERVER_APP, Study, project_text
from fedsift.deploy import process
from fedsift.deploy.credentials import Roster
from fedsift.deploy.runtime import FleetGrid, SuperLink, Unreachable
from fedsift.errors import RunError, UserError
from fedsift.protocol.transport import Roll

log = logging.getLogger("fedsift")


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
        process.flower("flower-superlink", Path(home), environment, *arguments) as child,
    ):
        link = SuperLink(port, (credentials / "ca.crt").read_bytes())
        if not _admit_when_ready(link, roster, child):
            raise RunError(f"Cannot listen on {listen}:{process.log_tail(Path(home))}")
        try:
            with link.run(_bundle(study)) as (grid, context):
                grid.roll = _roll(roster, credentials)
                threading.Thread(
                    target=_watch_roster, args=(link, grid, roster_file, done), daemon=True
                ).start()
                log.info("Listening on %s for %d sites.", listen, len(roster.sites))
                yield grid, context
        except Unreachable as error:
            raise RunError("The SuperLink stopped answering. Start again with --resume.") from error
        finally:
            done.set()


def _roll(roster: Roster, credentials: Path) -> Roll:
    """The roster as the grid needs it. Unsigned keys are signed, if the authority's is at hand."""
    return roster.endorsed(credentials.parent / "authority.key").roll()


def _admit_when_ready(link: SuperLink, roster: Roster, child: process.Child) -> bool:
    """Register the roster's keys as soon as the SuperLink answers. False if it never does."""
    deadline = time.monotonic() + 300
    while child.poll() is None and time.monotonic() < deadline:
        try:
            link.admit_only(roster.sites)
            return True
        except Unreachable:
            time.sleep(0.2)
    return False


def _watch_roster(
    link: SuperLink, grid: FleetGrid, roster_file: Path, done: threading.Event
) -> None:
    """Apply additions and revocations while the coordinator runs."""
    applied_version = None
    while not done.wait(0.5):
        try:
            stat = roster_file.stat()
            version = (stat.st_ino, stat.st_mtime_ns, stat.st_size)
            if version != applied_version:
                roster = Roster.read(roster_file)
                link.admit_only(roster.sites)
                grid.roll = _roll(roster, roster_file.parent)
                applied_version = version
        except (UserError, OSError, Unreachable) as error:
            if not done.wait(5):
                log.warning("The roster could not be applied: %s", error)


def _bundle(study: Study) -> dict[str, bytes]:
    """The files of the Flower app bundle. Every site gets it, so its only code is what they run."""
    modules = [name.partition(":")[0].removesuffix(".py") for name in study.site_code()]
    paths = [study.folder / f"{module}.py" for module in modules]
    contents = {path.name: path.read_bytes() for path in paths if path.is_file()}
    contents["README.md"] = b"A fedsift study.\n"
    project = project_text("", "", (SERVER_APP, CLIENT_APP), [f"/{name}" for name in contents])
    return {"pyproject.toml": project.encode(), **contents}
