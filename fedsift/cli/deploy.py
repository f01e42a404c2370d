"""`fedsift provision`, `fedsift serve` and `fedsift join`."""

import gc
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer

from fedsift.cli import options
from fedsift.cli.run import print_summary
from fedsift.common import files
from fedsift.common.words import printable
from fedsift.config.study import Study, overrides
from fedsift.errors import UserError


def provision(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the credentials are kept.")],
    host: Annotated[str | None, typer.Option(help="The name or address that sites dial.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="[default: 9092]")] = None,
    site: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Add a site.")] = None,
    public_key: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=FILE", help="Add a site that made its own key."),
    ] = None,
    revoke: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Shut one out.")] = None,
    erase: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Revoke one, and take its sums out.")
    ] = None,
    compose: Annotated[
        Path | None,
        typer.Option(metavar="STUDY", help="Add every site in a study's data; write compose.yaml."),
    ] = None,
) -> None:
    """Make or change a federation's credentials."""
    from fedsift.api.studies import checked, is_light, open_study
    from fedsift.config.settings import Settings
    from fedsift.data.federation import site_paths
    from fedsift.deploy import credentials
    from fedsift.deploy.compose import write_compose
    from fedsift.privacy.identity import fingerprint

    study = checked(open_study(compose, {}), {}) if compose else None
    data = site_paths(Settings.of(study.config)) if study else {}
    if compose and host not in (None, "coordinator"):
        raise UserError("With --compose, sites dial the host 'coordinator'. Leave --host out.")
    revoke, erase = revoke or [], erase or []
    keys = {}
    for pair in public_key or []:
        name, _, file = pair.partition("=")
        if not file:
            raise UserError(f"--public-key {name} names no file. Write NAME=site.pub.")
        keys[name] = credentials.read_public_key(Path(file))
    added = [*(site or []), *keys, *(name for name in data if name not in [*revoke, *erase])]
    dialled = "coordinator" if compose else host
    roster = credentials.provision(folder, dialled, port, added, revoke, erase, keys)
    print(f"The coordinator, at {roster.address}, needs {folder / 'coordinator'}")
    if added or not (revoke or erase):
        for name, key in roster.sites.items():
            print(printable(f"Site {name} needs {credentials.bundle_folder(folder, name)}"))
            print(f"  Its key's fingerprint is {fingerprint(key)}")
    for name in revoke:
        if name not in erase:
            stays = "What it has sent stays; --erase takes that out."
            print(printable(f"Site {name} is revoked. {stays}"))
    if erase:
        from fedsift.api.erasure import carry_out

        for line in carry_out(folder / "coordinator", erase):
            print(printable(line))
    if study:
        image, build = ("fedsift-light", "build") if is_light(study) else ("fedsift", "build full")
        print(f"Build the image in the checkout with: docker compose {build}")
        path = write_compose(folder, roster, data, study, image)
        print(f"Start it with: docker compose -f {path} up")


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
    standing: Annotated[
        bool, typer.Option("--standing", help="Serve visits until stopped, with no rounds.")
    ] = False,
) -> None:
    """Be the coordinator: admit the roster's sites and run the study."""
    with _lasting_objects():
        from fedsift.api import serving
        from fedsift.api.studies import checked, open_study

    flags = {"strategy": strategy, "rounds": rounds, "seed": seed, "out": out}
    given = options.given(sets, resume=resume or None, **flags)
    base = open_study(study, given)
    chosen = checked(base if study else Study(Path.cwd()), given)
    if (credentials / "coordinator").is_dir():
        credentials /= "coordinator"
    _exit_on_sigterm(0 if standing else 1)
    if standing:
        with suppress(KeyboardInterrupt):
            serving.stand(credentials, chosen, listen)
    else:
        folder = serving.run(credentials, chosen, listen)
        print_summary(files.read_json(folder / "summary.json"), folder)


def join(
    bundle: Annotated[Path, typer.Argument(help="This site's folder from provision.")],
    data: Annotated[Path, typer.Option(metavar="PATH", help="This site's data.")],
    store: Annotated[
        Path | None, typer.Option(metavar="DIR", help="State and model. [default: BUNDLE/store]")
    ] = None,
    sets: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="An owner's setting.")
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Make one visit, and exit.")] = False,
    every: Annotated[
        str | None, typer.Option(metavar="TIME", help="Visit at this interval: 30m, 6h, 1d.")
    ] = None,
) -> None:
    """Be a site: check the data, connect, and keep reconnecting."""
    with _lasting_objects():
        from client_app.app import app
        from fedsift.deploy import site

    if once and every:
        raise UserError("Give --once or --every, not both.")
    interval = _seconds(every) if every else None
    _exit_on_sigterm(1 if once else 0)
    owners, visits = overrides(sets or []), once or bool(every)
    with site.caller(bundle, data, store, owners, app, visits) as caller:
        if once:
            caller.visit()
        else:
            caller.repeat(interval)


@contextmanager
def _lasting_objects() -> Iterator[None]:
    """Keep the garbage collector off what imports make. It takes a quarter of a short visit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _seconds(text: str) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(s|m|min|h|d)", text.strip().lower())
    if not match or not float(match[1]):
        raise UserError(f"--every cannot be '{text}'. Give a time such as 90s, 30m, 6h or 1d.")
    unit = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}[match[2]]
    return min(float(match[1]) * unit, 1e9)


def _exit_on_sigterm(code: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(code))
