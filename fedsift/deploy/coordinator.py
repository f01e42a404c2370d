"""`fedsift serve`: a SuperLink that admits the roster, and the study run on it."""

import logging
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from flwr.serverapp import ServerApp

from fedsift.deploy.credentials import Roster
from fedsift.deploy.process import flower, free_port
from fedsift.deploy.runtime import SuperLink, Unreachable
from fedsift.errors import RunError, UserError
from fedsift.study import CLIENT_APP, SERVER_APP, Study, project_text

log = logging.getLogger("fedsift")


def serve(credentials: Path, study: Study, app: ServerApp, listen: str | None) -> None:
    """Flower's own state is not kept: after a restart, sites reconnect and the checkpoint rules."""
    roster_file = credentials / "roster.json"
    roster, port = Roster.read(roster_file), free_port()
    if not roster.sites:
        raise UserError(f"{roster_file} has no sites. Add some with `fedsift provision --site`.")
    config = study.config | (
        {"sites": len(roster.sites)} if study.config["sites"] == "auto" else {}
    )
    listen = listen or f"{'[::]' if ':' in roster.host else '0.0.0.0'}:{roster.port}"
    arguments = [
        *("--isolation", "process", "--enable-supernode-auth", "--fleet-api-address", listen),
        *("--host", "127.0.0.1", "--port", port, "--ssl-ca-certfile", credentials / "ca.crt"),
        *(
            "--ssl-certfile",
            credentials / "server.crt",
            "--ssl-keyfile",
            credentials / "server.key",
        ),
    ]
    done = threading.Event()
    with (
        tempfile.TemporaryDirectory() as home,
        flower("flower-superlink", Path(home), *arguments) as child,
    ):
        link = SuperLink(port, (credentials / "ca.crt").read_bytes())
        _start(link, roster, child, listen)
        log.info("Listening on %s for %d sites.", listen, len(roster.sites))
        threading.Thread(target=_follow, args=(link, roster_file, done), daemon=True).start()
        try:
            with link.run(_bundle(study)) as (grid, context):
                context.run_config = config
                app(grid, context)
        except Unreachable as error:
            raise RunError("The SuperLink stopped answering. Start again with --resume.") from error
        finally:
            done.set()


def _start(link: SuperLink, roster: Roster, child: "subprocess.Popen[bytes]", listen: str) -> None:
    end = time.monotonic() + 300
    while child.poll() is None and time.monotonic() < end:
        try:
            return link.admit_only(roster.sites)
        except Unreachable:
            time.sleep(0.2)
    raise RunError(f"The SuperLink did not start. See above, and check that {listen} is free.")


def _follow(link: SuperLink, roster_file: Path, done: threading.Event) -> None:
    """Apply additions and revocations while the run goes on."""
    while not done.wait(2):
        try:
            link.admit_only(Roster.read(roster_file).sites)
        except (UserError, Unreachable) as error:
            log.warning("The roster could not be applied: %s", error)


def _bundle(study: Study) -> dict[str, bytes]:
    """Flower sends this to every site, so it holds only the code that sites must run."""
    modules = [name.partition(":")[0].removesuffix(".py") for name in study.site_code()]
    paths = [study.folder / f"{module}.py" for module in modules]
    own = {path.name: path.read_bytes() for path in paths if path.is_file()}
    own["README.md"] = b"A fedsift study.\n"
    project = project_text("", "", (SERVER_APP, CLIENT_APP), [f"/{name}" for name in own])
    return {"pyproject.toml": project.encode(), **own}
