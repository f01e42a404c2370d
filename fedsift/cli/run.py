"""`fedsift run` and `fedsift report`."""

import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

from fedsift.cli import options
from fedsift.common.words import percent, printable, privacy, short, size, table
from fedsift.errors import UserError
from fedsift.report import figures, findings, write_report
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
    outputs = ("history.jsonl", "summary.json", "comparison.json")
    if not any((out / name).exists() for name in outputs):
        raise UserError(f"{out} holds no run. Give the folder that has history.jsonl.")
    print(write_report(out))


def print_summary(summary: dict[str, Any], out: Path) -> None:
    """Print a finished run's main figures, its headline, and the privacy that it gave."""
    sites = summary["sites"].values()
    privacy_summary = summary.get("privacy", {})
    rows: list[tuple[str, str]] = []
    for name, figure in figures.overall(summary).items():
        if figure:
            title = figures.TITLES[name]
            cell = figures.cell(figure, signed=name in figures.DIFFERENCES)
            rows.append((f"  {title}" if rows else title[0].upper() + title[1:], cell))
    if summary["classes"]:
        rows += _accuracy_rows(summary)
    for modality, groups in summary["groups"].items():
        group_sizes = " + ".join(str(len(group)) for group in groups)
        rows.append((f"Groups for {modality}", f"{group_sizes} sites"))
    rows.append(("Sent per site", size(summary["bytes_up"] / len(sites))))
    rows.append(("Received per site", size(summary["bytes_down"] / len(sites))))
    if (out / "model").exists():
        rows.append(("Shared model", str(short(out) / "model")))
    for title, name in (("Effects", "effects.csv"), ("Patients", "patients.html")):
        if (out / name).exists():
            rows.append((title, str(short(out) / name)))
    rows.append(("Report", str(short(out) / "report.html")))
    print("\n" + table(rows))
    print("\n" + textwrap.fill(printable(read_run(out).headline()), 100))
    for entry in summary["notes"]:
        if entry["site"] == "(all)" and not summary["classes"]:
            print(textwrap.fill(printable(f"Note: {entry['note']}."), 100))
    if "effects" in summary:
        for note in findings.effects_notes(summary["effects"]):
            print(textwrap.fill(printable(f"Effects: {note}"), 100))
    if privacy_summary:
        print(privacy(privacy_summary))


def _accuracy_rows(summary: dict[str, Any]) -> list[tuple[str, str]]:
    if "validated" in summary:
        return [("Accuracy", percent(summary["accuracy"]))]
    accuracy_title = f"Accuracy with {summary['strategy']}"
    if summary.get("privacy", {}).get("scores_from") == "shared model":
        accuracy_title = "Accuracy of the shared model"
    alone_title = "  training alone"
    if any(site["n_test"] and not site["n_train"] for site in summary["sites"].values()):
        alone_title += ", at the sites with labels"
    return [
        (accuracy_title, percent(summary["accuracy"])),
        (alone_title, percent(summary["alone_accuracy"])),
        ("  always the majority class", percent(summary["majority_accuracy"])),
    ]
