"""Reading a run's output files back, and summing them up in words."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsift.common import files
from fedsift.common.words import percent, size
from fedsift.errors import UserError
from fedsift.report import figures
from fedsift.report.verdict import gain_interval, gain_words, missed_words

_REQUIRED_KEYS = {"round", "accuracy", "answered", "bytes_up", "bytes_down", "troubles"}


@dataclass(frozen=True)
class Run:
    summary: dict[str, Any] | None
    """None while the run lasts."""
    history: list[dict[str, Any]]
    groups: dict[str, Any]

    def answer(self) -> str:
        """The headline, followed by the details."""
        headline, details = self.headline(), self.details()
        return f"{headline} {details}" if details else headline

    def headline(self) -> str:
        """The run's accuracy against training alone, or why there is no such figure."""
        strategy = self.groups["strategy"]
        summary = self.summary
        if summary is None:
            latest = self.history[-1]
            return (
                f"{strategy} has not finished: after round {latest['round']}, accuracy is"
                f" {percent(latest['accuracy'])}."
            )
        sites = self.sites()
        if not sites:
            return "No site has visited yet."
        if measured := figures.headline(summary):
            lead = "For the given model" if "validated" in summary else f"With {strategy}"
            return f"{lead}, {measured}"
        if self.has_only_totals():
            return _headline_from_totals(summary) + missed_words(summary)
        if summary["accuracy"] is None:
            return f"{strategy} trained {len(sites)} sites, but none has scored test samples."
        compared = [site for site in sites if site["gain"] is not None]
        if "validated" in summary:
            share = percent(summary["accuracy"])
            return f"The given model's accuracy is {share}.{missed_words(summary)}"
        if not compared:
            return (
                f"With {strategy}, accuracy is {percent(summary['accuracy'])} at sites without"
                f" labels.{missed_words(summary)}"
            )
        accuracy = _pooled_accuracy(compared)
        alone = summary["alone_accuracy"]
        tested = sum(site["n_test"] for site in compared)
        interval = gain_interval(summary | {"accuracy": accuracy}, tested)
        return (
            f"With {strategy}, accuracy is {percent(accuracy)}, against {percent(alone)} for"
            f" training alone: {gain_words(accuracy - alone, interval)}.{missed_words(summary)}"
        )

    def details(self) -> str:
        """How many sites gained and lost, and the traffic per site. Empty until there are sites."""
        sites = self.sites()
        if not self.summary or not sites:
            return ""
        sent = size(self.summary["bytes_up"] / len(sites))
        received = size(self.summary["bytes_down"] / len(sites))
        traffic = f"Each site sent {sent} and received {received}, on average."
        if figures.headline(self.summary) and (missed := missed_words(self.summary)):
            traffic = f"At a threshold of one half,{missed} {traffic}"
        if self.has_only_totals():
            return f"{traffic} Only each site knows its own score."
        intervals = [site["gain_interval"] for site in sites if site["gain"] is not None]
        if not intervals or figures.headline(self.summary):
            return traffic
        gained = sum(low > 0 for low, _ in intervals)
        lost = sum(high < 0 for _, high in intervals)
        text = (
            f"Beyond chance, {gained} of {len(intervals)} sites gained and {lost or 'none'} lost."
        )
        unlabelled = [
            site for site in sites if site["gain"] is None and site["accuracy"] is not None
        ]
        if unlabelled:
            accuracy = percent(_pooled_accuracy(unlabelled))
            text += f" At the {len(unlabelled)} without labels it is {accuracy}."
        return f"{text} {traffic}"

    def trains_classes(self) -> bool:
        """Otherwise it has no rounds, groups or accuracies of training."""
        summary = self.summary or {}
        return (
            summary.get("task", "classification") == "classification" and "validated" not in summary
        )

    def has_only_totals(self) -> bool:
        """Whether every site kept its scores to itself, as when deployed with a secure sum."""
        sites = self.summary["sites"] if self.summary else {}
        return bool(sites) and all(site["n_test"] is None for site in sites.values())

    def sites(self) -> list[dict[str, Any]]:
        """The sites with their names and gains, smallest gain first. Those with none come last."""
        if not self.summary:
            return []
        sites = []
        for name, site in self.summary["sites"].items():
            gain = interval = None
            if site["alone_accuracy"] is not None:
                gain = site["accuracy"] - site["alone_accuracy"]
                interval = gain_interval(site, site["n_test"])
            sites.append({**site, "name": name, "gain": gain, "gain_interval": interval})
        return sorted(sites, key=lambda site: (site["gain"] is None, site["gain"] or 0))

    def curve(self) -> list[tuple[float, float]]:
        """For each scored round: the bytes per site so far, both ways, and the accuracy."""
        return [
            ((entry["bytes_up"] + entry["bytes_down"]) / self.groups["sites"], entry["accuracy"])
            for entry in self.history
            if entry["accuracy"] is not None
        ]

    def impact(self) -> dict[str, float]:
        """Each modality's Shapley impact, averaged over the rounds."""
        impacts = defaultdict(list)
        for entry in self.history:
            for modality, impact in entry.get("impact", {}).items():
                impacts[modality].append(impact)
        return {modality: sum(values) / len(values) for modality, values in impacts.items()}

    def uploads(self) -> list[dict[str, list[str]]]:
        """For each round, the sites that uploaded each part."""
        return [entry["uploads"] for entry in self.history if "uploads" in entry]

    def troubles(self) -> list[dict[str, Any]]:
        """Each dropout or refused update once, with the rounds in which it came up."""
        rounds_by_trouble = defaultdict(list)
        for entry in self.history:
            round = "close" if "close" in entry else entry["round"]
            for trouble in entry["troubles"]:
                rounds_by_trouble[tuple(trouble.items())].append(round)
        return [dict(trouble, rounds=rounds) for trouble, rounds in rounds_by_trouble.items()]


def _pooled_accuracy(sites: list[dict[str, Any]]) -> float:
    correct = sum(site["accuracy"] * site["n_test"] for site in sites)
    return float(correct / sum(site["n_test"] for site in sites))


def _headline_from_totals(summary: dict[str, Any]) -> str:
    """The headline of a deployed run with a secure sum or noise."""
    accuracy, alone = summary["accuracy"], summary["alone_accuracy"]
    if accuracy is None:
        return f"{summary['strategy']} has served {len(summary['sites'])} sites."
    if summary["privacy"]["epsilon"]:
        return f"By noisy counts, the shared model's accuracy is about {percent(accuracy)}."
    if alone is None:
        return f"Accuracy is {percent(accuracy)}."
    interval = summary.get("gain_interval")
    gain = f": {gain_words(accuracy - alone, interval)}" if interval else ""
    return f"Accuracy is {percent(accuracy)}, against {percent(alone)} for training alone{gain}."


def read_run(out: Path) -> Run:
    """Read a run's output folder, doing without a damaged history or groups.json."""
    summary = files.read_json(out / "summary.json") if (out / "summary.json").exists() else None
    history = read_history(out)
    if not (history or summary):
        raise UserError(f"The run in {out} stopped before its first checkpoint. Add --resume.")
    if summary and history:
        latest = history[-1]
        last_summarised = summary["rounds"] + 1 if "close" in latest else summary["rounds"]
        if latest["round"] > last_summarised:
            summary = None  # the run was resumed after this summary was written
    groups = {
        "strategy": summary["strategy"] if summary else "The run",
        "sites": len(summary["sites"]) if summary else history[0]["answered"],
        "modalities": None,
    }
    with suppress(FileNotFoundError, files.DamagedError):
        groups |= files.read_json(out / "groups.json")
    return Run(summary, history, groups)


def read_history(out: Path) -> list[dict[str, Any]]:
    """The entries of history.jsonl, without those that are damaged or still being written."""
    try:
        *whole_lines, _ = (out / "history.jsonl").read_bytes().split(b"\n")
    except FileNotFoundError:
        return []
    entries = []
    for line in whole_lines:
        start = line.rfind(b'{"format"')  # a crash may have left half an entry before it
        with suppress(ValueError, TypeError):
            entry = json.loads(line[start:])
            if set(entry) >= _REQUIRED_KEYS:
                entries.append(entry)
    return entries
