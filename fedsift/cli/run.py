"""`fedsift run` and `fedsift report`."""

import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

from fedsift.cli import options
from fedsift.common.words import percent, printable, privacy, short, size, table
from fedsift.errors import UserError
from fedsift.report import write_report
from fedsift.report.outputs import read_run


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
    from fedsift.api import runs

    flags = {"data": data, "strategy": strategy, "rounds": rounds, "seed": seed, "out": out}
    result = runs.run(study, options.given(sets, resume=resume or None, **flags))
    print_summary(result.summary, result.out)


def report(out: Annotated[Path, typer.Argument(help="A run's output folder.")]) -> None:
    """Rebuild OUT/report.html."""
    if not any(
        (out / name).exists() for name in ("history.jsonl", "summary.json", "comparison.json")
    ):
        raise UserError(f"{out} holds no run. Give the folder that has history.jsonl.")
    print(write_report(out))


def print_summary(summary: dict[str, Any], out: Path) -> None:
    sites = len(summary["sites"])
    unlabelled = any(site["n_test"] and not site["n_train"] for site in summary["sites"].values())
    shared = summary.get("privacy", {}).get("scores_from") == "shared model"
    rows = [
        (
            f"Accuracy {'of the shared model' if shared else 'with ' + summary['strategy']}",
            percent(summary["accuracy"]),
        ),
        (
            "  training alone" + ", at the sites with labels" * unlabelled,
            percent(summary["alone_accuracy"]),
        ),
        ("  always the majority class", percent(summary["majority_accuracy"])),
        *(
            (f"Groups for {name}", " + ".join(str(len(group)) for group in groups) + " sites")
            for name, groups in summary["groups"].items()
        ),
        ("Sent per site", size(summary["bytes_up"] / sites)),
        ("Received per site", size(summary["bytes_down"] / sites)),
        *([("Shared model", str(short(out) / "model"))] if (out / "model").exists() else []),
        ("Report", str(short(out) / "report.html")),
    ]
    print("\n" + table(rows))
    print("\n" + textwrap.fill(printable(read_run(out).headline()), 100))
    if about := summary.get("privacy"):
        print(privacy(about))
