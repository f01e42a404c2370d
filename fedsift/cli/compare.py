"""`fedsift compare`: strategies by seeds, on identical splits."""

from typing import Annotated

import typer

from fedsift import USUAL_COMPARISON
from fedsift.cli import options


def compare(
    study: options.StudyFolder = None,
    data: options.Data = None,
    strategy: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[,KEY=VALUE...]",
            help="Repeat for each strategy. Settings after a comma apply to that one only.",
        ),
    ] = None,
    rounds: options.Rounds = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="The first seed.")] = None,
    seeds: Annotated[int, typer.Option(metavar="N", min=1, help="How many seeds.")] = 3,
    link_speed: Annotated[
        float, typer.Option(metavar="MBIT/S", min=1e-6, help="For the calculated time on a link.")
    ] = 1.0,
    sets: options.Sets = None,
    out: options.Out = None,
    resume: options.Resume = False,
) -> None:
    """Run several strategies over several seeds, and tabulate them."""
    from fedsift.api import runs

    entries = {entry: runs.entry_of(entry) for entry in strategy or USUAL_COMPARISON}
    cli_config = options.given(
        sets, resume=resume or None, data=data, rounds=rounds, seed=seed, out=out
    )
    result = runs.compare(study, cli_config, entries, seeds, link_speed)
    print(f"\n{result}")
