"""`fedsift run` and `fedsift report`."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from fedsift.cli import options
from fedsift.errors import UserError
from fedsift.report import write_report
from fedsift.report.words import percent, size, table
from fedsift.settings import Settings
from fedsift.study import Study

_NOTES_SHOWN = 5


def run(
    study: options.StudyFolder = None,
    data: options.Data = None,
    strategy: options.Strategy = None,
    rounds: options.Rounds = None,
    seed: options.Seed = None,
    sets: options.Sets = None,
    out: options.Out = None,
    resume: options.Resume = False,
) -> None:
    """Simulate a federation in this process. With no arguments, the demo."""
    flags = {"data": data, "strategy": strategy, "rounds": rounds, "seed": seed, "out": out}
    chosen = options.checked(*options.study_of(study, sets, resume=resume or None, **flags))
    folder = options.out_folder(chosen.config, "run")
    print_summary(simulate(chosen, folder), folder)


def report(out: Annotated[Path, typer.Argument(help="A run's output folder.")]) -> None:
    """Rebuild OUT/report.html."""
    if not (out / "history.jsonl").exists() and not (out / "comparison.json").exists():
        raise UserError(f"{out} holds no run. Give the folder that has history.jsonl.")
    print(write_report(out))


def simulate(study: Study, out: Path) -> dict[str, Any]:
    """Check the data, run the study, and return its summary."""
    from fedsift.data import checks
    from fedsift.data.federation import open_federation
    from fedsift.embedded import EmbeddedGrid, run_embedded, simulated_nodes

    config = study.config | {"out": str(out)}
    _, problems = open_federation(Settings.of(config)).check()
    checks.refuse(problems)
    for line in checks.condensed(problems)[:_NOTES_SHOWN]:
        logging.getLogger("fedsift").info("Note: %s", line)
    if len(checks.condensed(problems)) > _NOTES_SHOWN:
        logging.getLogger("fedsift").info("There are more notes; `fedsift check` lists them.")
    run_embedded(config, EmbeddedGrid(simulated_nodes(config, study.client_app)), study.server_app)
    return dict(json.loads((out / "summary.json").read_text(encoding="utf-8")))


def print_summary(summary: dict[str, Any], out: Path) -> None:
    sites = len(summary["sites"])
    rows = [
        (f"Accuracy with {summary['strategy']}", percent(summary["accuracy"])),
        ("  training alone", percent(summary["alone_accuracy"])),
        ("  always the majority class", percent(summary["majority_accuracy"])),
        *(
            (f"Groups for {name}", " + ".join(str(len(group)) for group in groups) + " sites")
            for name, groups in summary["groups"].items()
        ),
        ("Sent per site", size(summary["bytes_up"] / sites)),
        ("Received per site", size(summary["bytes_down"] / sites)),
        ("Report", str(out / "report.html")),
    ]
    print("\n" + table(rows))
