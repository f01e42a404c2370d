"""The arguments that several commands share, and the checked settings that they add up to."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from fedsift.references import resolve
from fedsift.settings import DEMO, Config
from fedsift.study import Study, overrides, read_study

StudyFolder = Annotated[Path | None, typer.Argument(metavar="[STUDY]", help="A study's folder.")]
Data = Annotated[
    str | None, typer.Option(metavar="PATH|NAME", help="One entry per site, or 'watch'.")
]
Strategy = Annotated[str | None, typer.Option(metavar="NAME|module:Class", help="The strategy.")]
Rounds = Annotated[int | None, typer.Option(metavar="N", help="Rounds after enrolment.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="The random seed.")]
Sets = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any setting.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The folder for the outputs.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on from the checkpoint.")]


def study_of(folder: Path | None, sets: list[str] | None, **flags: object) -> tuple[Study, Config]:
    """A study, and the settings that the command line lays over it.

    With no study and no data, the study is the demo.
    """
    given = overrides(sets or [])
    given |= {key: str(value) for key, value in flags.items() if value is not None}
    study = read_study(folder) if folder else Study(Path.cwd(), {} if "data" in given else DEMO)
    study.make_importable()
    return study, given


def checked(study: Study, given: Config, also: Sequence[str] = ()) -> Study:
    """The study with every setting of its strategy filled in and of the right type."""
    others = [*also, *([str(study.config["strategy"])] if "strategy" in study.config else [])]
    config = study.config | given
    strategy = resolve("server_app.catalogue:configure")(config, others)
    return replace(study, config=strategy.config() | {"strategy": strategy.settings.strategy})


def out_folder(config: Config, stem: str) -> Path:
    """With no folder set, a new numbered one; or, to resume, the latest."""
    if config["out"] != "auto":
        return Path(str(config["out"]))
    numbers = [path.name.removeprefix(f"{stem}-") for path in Path("runs").glob(f"{stem}-*")]
    latest = max((int(number) for number in numbers if number.isdigit()), default=0)
    return Path("runs") / f"{stem}-{latest if config['resume'] and latest else latest + 1}"
