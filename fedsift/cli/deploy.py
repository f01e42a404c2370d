"""`fedsift provision`, `fedsift serve` and `fedsift join`."""

import json
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from fedsift.cli import options
from fedsift.cli.run import print_summary
from fedsift.errors import UserError
from fedsift.references import resolve
from fedsift.report.words import printable
from fedsift.study import Study, overrides


def provision(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the credentials are kept.")],
    host: Annotated[str | None, typer.Option(help="The name or address that sites dial.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="[default: 9092]")] = None,
    site: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Add a site.")] = None,
    revoke: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Shut one out.")] = None,
    compose: Annotated[
        Path | None,
        typer.Option(metavar="STUDY", help="Add every site in a study's data; write compose.yaml."),
    ] = None,
) -> None:
    """Make or change a federation's credentials."""
    from fedsift.api.studies import checked, open_study
    from fedsift.data.federation import site_paths
    from fedsift.deploy import credentials
    from fedsift.deploy.compose import write_compose
    from fedsift.settings import Settings

    study = checked(open_study(compose, {}), {}) if compose else None
    data = site_paths(Settings.of(study.config)) if study else {}
    if compose and host not in (None, "coordinator"):
        raise UserError("With --compose, sites dial the host 'coordinator'. Leave --host out.")
    added = [*(site or []), *(name for name in data if name not in (revoke or []))]
    roster = credentials.provision(
        folder, "coordinator" if compose else host, port, added, revoke or []
    )
    print(f"The coordinator, at {roster.address}, needs {folder / 'coordinator'}")
    for name in roster.sites:
        print(printable(f"Site {name} needs {credentials.bundle_folder(folder, name)}"))
    if study:
        print(f"Start it with: docker compose -f {write_compose(folder, roster, data, study)} up")


def serve(
    credentials: Annotated[Path, typer.Argument(help="The `coordinator` folder from provision.")],
    study: options.StudyFolder = None,
    strategy: options.Strategy = None,
    rounds: options.Rounds = None,
    seed: options.Seed = None,
    sets: options.Sets = None,
    out: options.Out = None,
    resume: options.Resume = False,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="[default: every interface]")
    ] = None,
) -> None:
    """Be the coordinator: admit the roster's sites and run the study."""
    from fedsift.api.studies import checked, open_study, out_folder
    from fedsift.deploy import coordinator

    flags = {"strategy": strategy, "rounds": rounds, "seed": seed, "out": out}
    given = options.given(sets, resume=resume or None, **flags)
    base = open_study(study, given)
    chosen = checked(base if study else Study(Path.cwd()), given)
    folder = out_folder(chosen.config, "run")
    if (credentials / "coordinator").is_dir():
        credentials /= "coordinator"
    _exit_on_sigterm(1)
    chosen = replace(chosen, config=chosen.config | {"out": str(folder)})
    coordinator.serve(credentials, chosen, resolve(chosen.server_app), listen)
    print_summary(json.loads((folder / "summary.json").read_text(encoding="utf-8")), folder)


def join(
    bundle: Annotated[Path, typer.Argument(help="This site's folder from provision.")],
    data: Annotated[Path, typer.Option(metavar="PATH", help="This site's data.")],
    store: Annotated[
        Path | None, typer.Option(metavar="DIR", help="State and model. [default: BUNDLE/store]")
    ] = None,
    sets: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="An owner's setting.")
    ] = None,
) -> None:
    """Be a site: check the data, connect, and keep reconnecting."""
    from client_app.app import app
    from fedsift.deploy import site

    _exit_on_sigterm(0)
    site.join(bundle, data, store, overrides(sets or []), app)


def _exit_on_sigterm(code: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(code))
