"""A run's output files, read back, and the sentence that they add up to."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsift import files
from fedsift.errors import UserError
from fedsift.files import read_json
from fedsift.report.words import percent, size

_IN_EVERY_ENTRY = {"round", "accuracy", "answered", "bytes_up", "bytes_down", "troubles"}


@dataclass(frozen=True)
class Run:
    summary: dict[str, Any] | None
    """None while the run lasts."""
    history: list[dict[str, Any]]
    groups: dict[str, Any]

    def answer(self) -> str:
        name = self.groups["strategy"]
        if self.summary is None:
            latest = self.history[-1]
            accuracy = percent(latest["accuracy"])
            return (
                f"{name} has not finished: after round {latest['round']}, accuracy is {accuracy}."
            )
        summary, sites = self.summary, len(self.summary["sites"])
        if not sites:
            return "No site has visited yet."
        up, down = (size(summary[key] / sites) for key in ("bytes_up", "bytes_down"))
        cost = f"{up} sent and {down} received per site"
        if all(site["n_test"] is None for site in summary["sites"].values()):
            return f"{_overall(summary)}, for {cost}. Only each site knows its own score."
        if summary["accuracy"] is None:
            return f"{name} trained {sites} sites for {cost}, but none has scored test samples."
        gains = [site["gain"] for site in self.sites() if site["gain"] is not None]
        better, worse = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
        unlabelled = [site for site in self.sites() if not site["n_train"] and site["n_test"]]
        right = sum((site["accuracy"] or 0) * site["n_test"] for site in unlabelled)
        unlabelled = [site for site in unlabelled if site["accuracy"] is not None]
        without = percent(right / sum(site["n_test"] for site in unlabelled)) if unlabelled else ""
        if not gains:
            return f"With {name}, accuracy is {without} at sites without labels, for {cost}."
        compared = [site for site in self.sites() if site["gain"] is not None]
        tested = sum(site["n_test"] for site in compared)
        accuracy = percent(sum(site["accuracy"] * site["n_test"] for site in compared) / tested)
        return (
            f"With {name}, accuracy is {accuracy}, against"
            f" {percent(summary['alone_accuracy'])} for training alone: {better} of"
            f" {sites - len(unlabelled)} sites gained and {worse or 'none'} lost, for {cost}."
        ) + f" At the {len(unlabelled)} without labels it is {without}." * bool(unlabelled)

    def sites(self) -> list[dict[str, Any]]:
        """From the smallest gain to the largest; sites with no score come last."""
        found = []
        for name, site in (self.summary or {"sites": {}})["sites"].items():
            alone = site["alone_accuracy"]
            gain = None if alone is None else site["accuracy"] - alone
            found.append({**site, "name": name, "gain": gain})
        return sorted(found, key=lambda site: (site["gain"] is None, site["gain"] or 0))

    def curve(self) -> list[tuple[float, float]]:
        """Bytes per site so far, both ways, against accuracy."""
        return [
            ((entry["bytes_up"] + entry["bytes_down"]) / self.groups["sites"], entry["accuracy"])
            for entry in self.history
            if entry["accuracy"] is not None
        ]

    def impact(self) -> dict[str, float]:
        values = defaultdict(list)
        for entry in self.history:
            for modality, impact in entry.get("impact", {}).items():
                values[modality].append(impact)
        return {modality: sum(each) / len(each) for modality, each in values.items()}

    def uploads(self) -> list[dict[str, list[str]]]:
        return [entry["uploads"] for entry in self.history if "uploads" in entry]

    def troubles(self) -> list[dict[str, Any]]:
        """Each trouble once, with the rounds in which it came up."""
        rounds = defaultdict(list)
        for entry in self.history:
            for trouble in entry["troubles"]:
                rounds[tuple(trouble.items())].append(
                    "close" if "close" in entry else entry["round"]
                )
        return [dict(trouble, rounds=numbers) for trouble, numbers in rounds.items()]


def _overall(summary: dict[str, Any]) -> str:
    """Of a deployed run with a secure sum or noise."""
    accuracy, alone = summary["accuracy"], summary["alone_accuracy"]
    if accuracy is None:
        return f"{summary['strategy']} has served {len(summary['sites'])} sites"
    if summary["privacy"]["epsilon"]:
        return f"By noisy counts, the shared model's accuracy is about {percent(accuracy)}"
    return f"Accuracy is {percent(accuracy)}, against {percent(alone)} for training alone"


def read_run(out: Path) -> Run:
    """Only the report needs the history and the groups, so it does without what is damaged."""
    summary = read_json(out / "summary.json") if (out / "summary.json").exists() else None
    history = read_history(out)
    if not (history or summary):
        raise UserError(f"The run in {out} stopped before its first checkpoint. Add --resume.")
    if summary and history and history[-1]["round"] > summary["rounds"] + ("close" in history[-1]):
        summary = None  # of an earlier close
    groups = {
        "strategy": summary["strategy"] if summary else "The run",
        "sites": len(summary["sites"]) if summary else history[0]["answered"],
        "modalities": None,
    }
    with suppress(FileNotFoundError, files.DamagedError):
        groups |= read_json(out / "groups.json")
    return Run(summary, history, groups)


def read_history(out: Path) -> list[dict[str, Any]]:
    entries = []
    with suppress(FileNotFoundError):
        for line in (out / "history.jsonl").read_bytes().split(b"\n")[:-1]:  # whole ones
            with suppress(ValueError, TypeError):
                entry = json.loads(line[line.rfind(b'{"format"') :])
                entries += [entry] * (set(entry) >= _IN_EVERY_ENTRY)
    return entries
