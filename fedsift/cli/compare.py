"""`fedsift compare`: strategies by seeds, on identical splits."""

import json
import logging
from typing import Annotated

import typer

from fedsift import files
from fedsift.cli import options
from fedsift.cli.run import simulate
from fedsift.errors import UserError
from fedsift.report import comparison, write_report
from fedsift.report.words import table
from fedsift.study import overrides

_USUAL = ["sift", "fmcl", "mfedmc", "fedavg", "local"]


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
    flags = {"data": data, "rounds": rounds, "seed": seed, "out": out}
    base, given = options.study_of(study, sets, resume=resume or None, **flags)
    entries = {entry: entry.split(",") for entry in strategy or _USUAL}
    names = [name for name, *_ in entries.values()]
    studies = {
        entry: options.checked(base, given | {"strategy": name} | overrides(own), names)
        for entry, (name, *own) in entries.items()
    }
    first = next(iter(studies.values())).config
    folder = options.out_folder(first, "compare")
    if first["out"] != "auto" and "out" not in given:  # the study's own folder is for its run
        folder = folder.with_name(f"{folder.name}-comparison")
    if not first["resume"] and any(
        (folder / name).exists() for name in ("comparison.json", "checkpoint")
    ):
        raise UserError(f"{folder} already holds runs. Add --resume, or choose another --out.")

    runs: dict[str, list[str]] = {entry: [] for entry in entries}
    for number in range(int(first["seed"]), int(first["seed"]) + seeds):
        for entry, each in studies.items():
            logging.getLogger("fedsift").info("\n%s, seed %d", entry, number)
            place = f"{files.folder_name(entry)}/seed-{number}"
            each.config["seed"] = number
            simulate(each, folder / place)
            runs[entry].append(place)
            about = {"format": files.FORMAT, "link_speed": link_speed, "runs": runs}
            files.write(folder / "comparison.json", json.dumps(about, indent=1))
            found = comparison.read(folder)
            files.write(folder / "comparison.csv", files.csv_text(found.spreadsheet()))
            write_report(folder)
    print(f"\n{table(found.rows())}\n\n{found.caption()}\nReport: {folder / 'report.html'}")
