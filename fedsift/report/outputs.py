"""A run's output files, read back, and the sentence that they add up to."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsift.common import files
from fedsift.common.files import read_json
from fedsift.common.words import percent, size
from fedsift.errors import UserError
from fedsift.report.verdict import gain_interval, gain_words, missed_words

_IN_EVERY_ENTRY = {"round", "accuracy", "answered", "bytes_up", "bytes_down", "troubles"}


@dataclass(frozen=True)
class Run:
    summary: dict[str, Any] | None
    """None while the run lasts."""
    history: list[dict[str, Any]]
    groups: dict[str, Any]

    def answer(self) -> str:
        return " ".join(filter(None, (self.headline(), self.details())))

    def headline(self) -> str:
        name, summary = self.groups["strategy"], self.summary
        if summary is None:
            latest = self.history[-1]
            so_far = percent(latest["accuracy"])
            return f"{name} has not finished: after round {latest['round']}, accuracy is {so_far}."
        if not (sites := self.sites()):
            return "No site has visited yet."
        if all(site["n_test"] is None for site in sites):
            return _overall(summary) + missed_words(summary)
        if summary["accuracy"] is None:
            return f"{name} trained {len(sites)} sites, but none has scored test samples."
        if not (compared := [site for site in sites if site["gain"] is not None]):
            said = (
                f"With {name}, accuracy is {percent(summary['accuracy'])} at sites without labels."
            )
            return said + missed_words(summary)
        accuracy, alone = _accuracy(compared), summary["alone_accuracy"]
        tested = sum(site["n_test"] for site in compared)
        gain = gain_words(accuracy - alone, gain_interval(summary | {"accuracy": accuracy}, tested))
        return (
            f"With {name}, accuracy is {percent(accuracy)}, against {percent(alone)} for training"
            f" alone: {gain}.{missed_words(summary)}"
        )

    def details(self) -> str:
        if not (self.summary and (sites := self.sites())):
            return ""
        up, down = (size(self.summary[key] / len(sites)) for key in ("bytes_up", "bytes_down"))
        said = [f"Each site sent {up} and received {down}, on average."]
        if all(site["n_test"] is None for site in sites):
            return f"{said[0]} Only each site knows its own score."
        if ranges := [site["gain_interval"] for site in sites if site["gain"] is not None]:
            better, worse = sum(low > 0 for low, _ in ranges), sum(high < 0 for _, high in ranges)
            counted = (
                f"Beyond chance, {better} of {len(ranges)} sites gained and {worse or 'none'} lost."
            )
            said.insert(0, counted)
            if blind := [s for s in sites if s["gain"] is None and s["accuracy"] is not None]:
                said.insert(
                    1, f"At the {len(blind)} without labels it is {percent(_accuracy(blind))}."
                )
        return " ".join(said)

    def sites(self) -> list[dict[str, Any]]:
        """From the smallest gain to the largest; sites with no score come last."""
        found = []
        for name, site in (self.summary or {"sites": {}})["sites"].items():
            alone = site["alone_accuracy"]
            gain = None if alone is None else site["accuracy"] - alone
            interval = None if alone is None else gain_interval(site, site["n_test"])
            found.append({**site, "name": name, "gain": gain, "gain_interval": interval})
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


def _accuracy(sites: list[dict[str, Any]]) -> float:
    right = sum(site["accuracy"] * site["n_test"] for site in sites)
    return float(right / sum(site["n_test"] for site in sites))


def _overall(summary: dict[str, Any]) -> str:
    """Of a deployed run with a secure sum or noise."""
    accuracy, alone = summary["accuracy"], summary["alone_accuracy"]
    if accuracy is None:
        return f"{summary['strategy']} has served {len(summary['sites'])} sites."
    if summary["privacy"]["epsilon"]:
        return f"By noisy counts, the shared model's accuracy is about {percent(accuracy)}."
    interval = summary.get("gain_interval")
    gain = f": {gain_words(accuracy - alone, interval)}" if interval else ""
    return f"Accuracy is {percent(accuracy)}, against {percent(alone)} for training alone{gain}."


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
