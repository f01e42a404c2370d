"""The mean and spread of several strategies' runs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev

from fedsift.common.files import read_json
from fedsift.common.words import counted, percent, size
from fedsift.report.outputs import Run, read_run

_SCORES = {
    "accuracy": "accuracy",
    "macro_f1": "macro-F1",
    "auc": "AUC",
    "rare_recall": "rare recall",
}
_COSTS: dict[str, tuple[str, Callable[[float], str]]] = {
    "bytes_up_per_site": ("up", size),
    "bytes_down_per_site": ("down", size),
    "cpu_seconds": ("CPU s", "{:.1f}".format),
    "calculated_link_seconds": ("link s*", "{:.1f}".format),
}
"""Each cost's title, and how to format it."""


@dataclass(frozen=True)
class Comparison:
    runs: dict[str, list[Run]]
    """By strategy: a run for each seed."""
    folders: dict[str, list[str]]
    """The output folders of those runs, relative to the comparison's."""
    link_speed: float
    pooled: dict[str, float | None] = field(default_factory=dict)
    """By seed: the accuracy of the learner behind `alone`, on all sites' training samples."""

    def figure(self, strategy: str, key: str) -> tuple[float, float] | None:
        """Mean and standard deviation over the seeds in which the figure is defined."""
        values = [self._value(run, key) for run in self.runs[strategy]]
        defined = [value for value in values if value is not None]
        if not defined:
            return None
        deviation = stdev(defined) if len(defined) > 1 else 0.0
        return fmean(defined), deviation

    def _value(self, run: Run, key: str) -> float | None:
        assert run.summary is not None
        if key == "pooled_accuracy":
            return self.pooled.get(str(run.summary["seed"]))
        if key == "cpu_seconds":
            return float(sum(entry[key] for entry in run.history))
        if key == "calculated_link_seconds":
            megabits = sum(entry["busiest_site_bytes"] for entry in run.history) * 8e-6
            return float(megabits / self.link_speed)
        if key.endswith("_per_site"):
            return float(run.summary[key.removesuffix("_per_site")] / len(run.summary["sites"]))
        return None if run.summary[key] is None else float(run.summary[key])

    def rows(self) -> list[list[str]]:
        """The table for people: a header, a row per strategy, then baselines that need no run."""
        header = ["strategy", *_SCORES.values(), *(title for title, _ in _COSTS.values())]
        rows = [header]
        for strategy in self.runs:
            scores = [self._score_cell(strategy, key) for key in _SCORES]
            costs = [self._cost_cell(strategy, key) for key in _COSTS]
            rows.append([strategy, *scores, *costs])
        first_strategy = next(iter(self.runs))
        blanks = [""] * (len(header) - 2)
        for baseline in ("alone", "pooled", "majority"):
            accuracy = self._score_cell(first_strategy, f"{baseline}_accuracy")
            rows.append([f"({baseline})", accuracy, *blanks])
        return rows

    def _score_cell(self, strategy: str, key: str) -> str:
        figure = self.figure(strategy, key)
        if figure is None:
            return "n/a"
        mean, deviation = figure
        return f"{100 * mean:.1f} ± {100 * deviation:.1f}"

    def _cost_cell(self, strategy: str, key: str) -> str:
        mean, _ = self.figure(strategy, key) or (0, 0)
        _, format_cost = _COSTS[key]
        return format_cost(mean)

    def spreadsheet(self) -> list[list[object]]:
        """The table for programs: a header, then each strategy's means and deviations."""
        keys = [*_SCORES, "alone_accuracy", "majority_accuracy", *_COSTS, "pooled_accuracy"]
        header: list[object] = ["strategy", "seeds"]
        for key in keys:
            header += [key, f"{key}_sd"]
        rows = [header]
        for strategy, runs in self.runs.items():
            row: list[object] = [strategy, len(runs)]
            for key in keys:
                row += self.figure(strategy, key) or ("", "")
            rows.append(row)
        return rows

    def caption(self) -> str:
        seeds = max(map(len, self.runs.values()))
        text = (
            f"Scores are %, mean ± standard deviation of {counted(seeds, 'seed')}; bytes are"
            " per site. (pooled) is (alone)'s learner on all training samples in one place."
            " CPU time includes embedding in the first run that needs it."
            " *Calculated, not measured: each round's busiest site at"
            f" {self.link_speed:g} Mbit/s."
        )
        sites = [site for runs in self.runs.values() for site in runs[0].sites()]
        if any(site["n_test"] and not site["n_train"] for site in sites):
            text += " (alone) and (majority) leave out sites with no labels to train on."
        return text

    def answer(self) -> str:
        """The headline: the most accurate strategy, and the runner-up."""
        accuracies = {}
        for strategy in self.runs:
            if figure := self.figure(strategy, "accuracy"):
                accuracies[strategy], _ = figure
        if not accuracies:
            return "No site has test samples, so there is nothing to rank."
        best, *others = sorted(accuracies, key=lambda name: accuracies[name], reverse=True)
        text = f"{best} is the most accurate, at {percent(accuracies[best])}"
        if others:
            text += f"; {others[0]} follows with {percent(accuracies[others[0]])}"
        return f"{text}."

    def curves(self) -> dict[str, list[tuple[float, float]]]:
        """Each strategy's accuracy against bytes, for the first seed."""
        return {strategy: runs[0].curve() for strategy, runs in self.runs.items()}


def read(folder: Path) -> Comparison:
    """Read a comparison's folder. Strategies that have no run yet are left out."""
    index = read_json(folder / "comparison.json")
    folders = {strategy: names for strategy, names in index["runs"].items() if names}
    runs = {
        strategy: [read_run(folder / name) for name in names] for strategy, names in folders.items()
    }
    return Comparison(runs, folders, index["link_speed"], index.get("pooled", {}))
