"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from fedsift.config.settings import Config
from fedsift.config.study import overrides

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


def given(sets: list[str] | None, **flags: object) -> Config:
    """The settings with which the command line overrides a study. A flag wins over `--set`."""
    from_flags = {key: str(value) for key, value in flags.items() if value is not None}
    return overrides(sets or []) | from_flags
