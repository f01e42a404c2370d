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
    """Flower's own state is not kept: after a restart, sites reconnect and our files rule."""
    roster_file = credentials / "roster.json"
    roster, port = Roster.read(roster_file), process.free_port()
    listen = listen or f"{'[::]' if ':' in roster.host else '0.0.0.0'}:{roster.port}"
    arguments = [
        *("--isolation", "process", "--enable-supernode-auth", "--fleet-api-address", listen),
        *("--host", "127.0.0.1", "--port", port, "--ssl-ca-certfile", credentials / "ca.crt"),
        *("--ssl-certfile", credentials / "server.crt"),
        *("--ssl-keyfile", credentials / "server.key"),
    ]
    done, environment = threading.Event(), os.environ | {process.ROSTER: str(roster_file)}
    with (
        tempfile.TemporaryDirectory() as home,
        process.flower("flower-superlink", Path(home), environment, *arguments) as child,
    ):
        link = SuperLink(port, (credentials / "ca.crt").read_bytes())
        if not _start(link, roster, child):
            raise RunError(f"Cannot listen on {listen}:{process.last_words(Path(home))}")
        try:
            with link.run(_bundle(study)) as (grid, context):
                grid.roll = _roll(roster, credentials)
                following = link, grid, roster_file, done
                threading.Thread(target=_follow, args=following, daemon=True).start()
                log.info("Listening on %s for %d sites.", listen, len(roster.sites))
                yield grid, context
        except Unreachable as error:
            raise RunError("The SuperLink stopped answering. Start again with --resume.") from error
        finally:
            done.set()


def _roll(roster: Roster, credentials: Path) -> Roll:
    """An older roster has no signatures on its keys until `provision` is run again."""
    return roster.endorsed(credentials.parent / "authority.key").roll()


def _start(link: SuperLink, roster: Roster, child: process.Child) -> bool:
    end = time.monotonic() + 300
    while child.poll() is None and time.monotonic() < end:
        try:
            link.admit_only(roster.sites)
            return True
        except Unreachable:
            time.sleep(0.2)
    return False


def _follow(link: SuperLink, grid: FleetGrid, roster_file: Path, done: threading.Event) -> None:
    """Apply additions and revocations while the coordinator runs."""
    applied = None
    while not done.wait(0.5):
        try:
            about = roster_file.stat()
            if (stamp := (about.st_ino, about.st_mtime_ns, about.st_size)) != applied:
                roster = Roster.read(roster_file)
                link.admit_only(roster.sites)
                grid.roll, applied = _roll(roster, roster_file.parent), stamp
        except (UserError, OSError, Unreachable) as error:
            if not done.wait(5):
                log.warning("The roster could not be applied: %s", error)


def _bundle(study: Study) -> dict[str, bytes]:
    """Flower sends this to every site, so it holds only the code that sites must run."""
    modules = [name.partition(":")[0].removesuffix(".py") for name in study.site_code()]
    paths = [study.folder / f"{module}.py" for module in modules]
    own = {path.name: path.read_bytes() for path in paths if path.is_file()}
    own["README.md"] = b"A fedsift study.\n"
    project = project_text("", "", (SERVER_APP, CLIENT_APP), [f"/{name}" for name in own])
    return {"pyproject.toml": project.encode(), **own}
