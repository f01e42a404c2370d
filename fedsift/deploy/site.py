"""`fedsift join`: a SuperNode that is kept connected, and a warm runner for its messages."""

import logging
import tempfile
import time
from pathlib import Path
from typing import NoReturn

from filelock import FileLock, Timeout
from flwr.clientapp import ClientApp

from fedsift.data import checks
from fedsift.data.federation import prepare, reading_of
from fedsift.data.forms import read_site
from fedsift.data.samples import Problem
from fedsift.deploy.credentials import Bundle
from fedsift.deploy.process import flower, free_port
from fedsift.deploy.runtime import Unreachable, WarmRunner
from fedsift.errors import UserError
from fedsift.policy import Policy
from fedsift.report.words import printable
from fedsift.schema import conflicts
from fedsift.settings import Config, Settings

log = logging.getLogger("fedsift")
RETRY_SECONDS = 5


def join(folder: Path, data: Path, store: Path | None, owners: Config, app: ClientApp) -> NoReturn:
    bundle, policy = Bundle.read(folder / "site.json"), Policy.parse(owners)
    _check(bundle.name, data, policy)
    store = (store or folder / "store").absolute()
    store.mkdir(parents=True, exist_ok=True)
    config = {key: str(value) for key, value in owners.items()}
    config |= {"name": bundle.name, "data": str(data.absolute()), "store": str(store)}
    try:
        lock = FileLock(store / ".lock").acquire(timeout=0)
    except Timeout:
        raise UserError(f"{store} is in use by another `fedsift join`. Stop that one.") from None
    with lock, tempfile.TemporaryDirectory() as home:
        port = free_port()
        runner = WarmRunner(port, app, config, Path(home) if policy.allow_code else None)
        arguments = [
            *("--superlink", bundle.coordinator, "--root-certificates", folder / "ca.crt"),
            *("--auth-supernode-private-key", folder / "site.key"),
            *("--isolation", "process", "--host", "127.0.0.1", "--port", port),
        ]
        log.info(
            "Joining %s as %r. The model will be in %s.",
            bundle.coordinator,
            bundle.name,
            store / "model",
        )
        while True:
            try:
                with flower("flower-supernode", Path(home), *arguments) as node:
                    while node.poll() is None:
                        if token := runner.waiting():
                            runner.answer(token)
                        time.sleep(0.1)
            except (Unreachable, RuntimeError) as error:
                log.warning("A message was lost: %s", error)
            log.warning("The connection was refused or lost. Trying again.")
            time.sleep(RETRY_SECONDS)


def _check(name: str, data: Path, policy: Policy) -> None:
    """The study's window is not known yet, so recordings are cut into a few short ones."""
    reading = policy.applied_to(reading_of(Settings(window=2, stride=1000)))
    samples = prepare(read_site(data, reading), name, reading.seed)
    spelling = [Problem(str(data), cause) for cause in conflicts({}, {name: samples.classes})]
    checks.refuse(problems := [*checks.inspect(samples), *spelling])
    for doubt in checks.condensed(problem for problem in problems if problem.doubt):
        log.warning("Doubt: %s", printable(doubt))
    policy.check_private(samples.columns)
    log.info(
        "The data is in order: %s, %d classes.", ", ".join(samples.columns), len(samples.classes)
    )
