"""The mean and spread of several strategies' runs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev

from fedsift.common.files import read_json
from fedsift.common.words import percent, size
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
Spread = tuple[float, float] | None


@dataclass(frozen=True)
class Comparison:
    runs: dict[str, list[Run]]
    places: dict[str, list[str]]
    link_speed: float
    pooled: dict[str, float | None] = field(default_factory=dict)
    """By seed: the accuracy of the learner behind `alone`, on all sites' training samples."""

    def figure(self, strategy: str, key: str) -> Spread:
        """Mean and standard deviation over the seeds in which the figure is defined."""
        values = [self._value(run, key) for run in self.runs[strategy]]
        known = [value for value in values if value is not None]
        return (fmean(known), stdev(known) if len(known) > 1 else 0.0) if known else None

    def _value(self, run: Run, key: str) -> float | None:
        assert run.summary is not None
        if key == "pooled_accuracy":
            return self.pooled.get(str(run.summary["seed"]))
        if key == "cpu_seconds":
            return float(sum(entry[key] for entry in run.history))
        if key == "calculated_link_seconds":
            return float(sum(e["busiest_site_bytes"] for e in run.history) * 8e-6 / self.link_speed)
        if key.endswith("_per_site"):
            return float(run.summary[key.removesuffix("_per_site")] / len(run.summary["sites"]))
        return None if run.summary[key] is None else float(run.summary[key])

    def rows(self) -> list[list[str]]:
        """For people: a header, a row per strategy, then the yardsticks that need no run."""

        def score(strategy: str, key: str) -> str:
            found = self.figure(strategy, key)
            return f"{100 * found[0]:.1f} ± {100 * found[1]:.1f}" if found else "n/a"

        def cost(strategy: str, key: str) -> str:
            return _COSTS[key][1]((self.figure(strategy, key) or (0, 0))[0])

        rows = [["strategy", *_SCORES.values(), *(title for title, _ in _COSTS.values())]]
        for name in self.runs:
            rows.append(
                [name, *(score(name, k) for k in _SCORES), *(cost(name, k) for k in _COSTS)]
            )
        for name in ("alone", "pooled", "majority"):
            figure = score(next(iter(self.runs)), f"{name}_accuracy")
            rows.append([f"({name})", figure, *[""] * (len(rows[0]) - 2)])
        return rows

    def spreadsheet(self) -> list[list[object]]:
        keys = [*_SCORES, "alone_accuracy", "majority_accuracy", *_COSTS, "pooled_accuracy"]
        rows: list[list[object]] = [
            ["strategy", "seeds", *(k + e for k in keys for e in ("", "_sd"))]
        ]
        for name, runs in self.runs.items():
            figures = [value for key in keys for value in self.figure(name, key) or ("", "")]
            rows.append([name, len(runs), *figures])
        return rows

    def caption(self) -> str:
        seeds = max(map(len, self.runs.values()))
        sites = [site for runs in self.runs.values() for site in runs[0].sites()]
        unlabelled = any(site["n_test"] and not site["n_train"] for site in sites)
        return (
            f"Scores are %, mean ± standard deviation of {seeds} seed{'s' * (seeds > 1)}; bytes are"
            " per site. (pooled) is (alone)'s learner on all training samples in one place."
            " CPU time includes embedding in the first run that needs it."
            " *Calculated, not measured: each round's busiest site at"
            f" {self.link_speed:g} Mbit/s."
        ) + " (alone) and (majority) leave out sites with no labels to train on." * unlabelled

    def answer(self) -> str:
        scores = {name: found[0] for name in self.runs if (found := self.figure(name, "accuracy"))}
        if not scores:
            return "No site has test samples, so there is nothing to rank."
        best, *others = sorted(scores, key=scores.__getitem__, reverse=True)
        runner_up = f"; {others[0]} follows with {percent(scores[others[0]])}" if others else ""
        return f"{best} is the most accurate, at {percent(scores[best])}{runner_up}."

    def curves(self) -> dict[str, list[tuple[float, float]]]:
        return {name: runs[0].curve() for name, runs in self.runs.items()}


def read(folder: Path) -> Comparison:
    about = read_json(folder / "comparison.json")
    places = {name: runs for name, runs in about["runs"].items() if runs}
    runs = {name: [read_run(folder / place) for place in each] for name, each in places.items()}
    return Comparison(runs, places, about["link_speed"], about.get("pooled", {}))
