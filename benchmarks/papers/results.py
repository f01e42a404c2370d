"""A table's runs as Markdown, and as curves of accuracy against uploaded bytes."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from fedsift.common.words import size
from fedsift.report.outputs import Run

Runs = dict[str, list[Run]]
"""For each row, a run for each seed."""


def markdown(title: str, runs: Runs) -> str:
    header = ["", "accuracy", "best round", "macro-F1", "up", "groups", "sites that uploaded"]
    lines = [header, ["---"] * len(header), *([row, *_cells(seeds)] for row, seeds in runs.items())]
    table = "\n".join("| " + " | ".join(cells) + " |" for cells in lines)
    summaries = [_summary(run) for run in next(iter(runs.values()))]
    alone = _score([summary["alone_accuracy"] for summary in summaries])
    majority = _score([summary["majority_accuracy"] for summary in summaries])
    return f"### {title}\n\n{table}\n\nAlone: {alone}. Each site's commonest class: {majority}.\n"


def _cells(seeds: list[Run]) -> list[str]:
    def mean(of: Callable[[Run], float]) -> float:
        return fmean(map(of, seeds))

    return [
        _score([_summary(run)["accuracy"] for run in seeds]),
        _score([max(entry["accuracy"] for entry in run.history) for run in seeds]),
        _score([_summary(run)["macro_f1"] for run in seeds]),
        size(mean(lambda run: _summary(run)["bytes_up"])),
        f"{mean(lambda run: fmean(map(len, _summary(run)['groups'].values()))):.1f}",
        f"{mean(_uploaders):.0f} of {len(_summary(seeds[0])['sites'])}",
    ]


def _summary(run: Run) -> dict[str, Any]:
    assert run.summary is not None, "the run has finished"
    return run.summary


def _score(shares: list[float]) -> str:
    spread = f" ± {100 * stdev(shares):.1f}" if len(shares) > 1 else ""
    return f"{100 * fmean(shares):.1f}{spread}"


def _uploaders(run: Run) -> int:
    by_part = (sites for entry in run.history for sites in entry.get("uploads", {}).values())
    return len({site for sites in by_part for site in sites})


def curve(run: Run) -> list[tuple[int, float]]:
    """All sites' uploaded bytes, and the accuracy that they bought.

    Sites score a round's encoders when they get them, so a score is in the entry after its uploads.
    """
    pairs = zip(run.history, run.history[1:], strict=False)
    return [(before["bytes_up"], after["accuracy"]) for before, after in pairs]


def draw_curves(results: Mapping[str, Runs], path: Path) -> None:
    """A panel for each table, with the mean over seeds. It leaves out the untrained encoders."""
    columns = min(len(results), 3)
    rows = math.ceil(len(results) / columns)
    figure = Figure(figsize=(4.4 * columns, 3.4 * rows), layout="constrained")
    for number, (title, runs) in enumerate(results.items(), 1):
        axes = figure.add_subplot(rows, columns, number, title=title, xscale="log")
        for row, seeds in runs.items():
            uploaded, accuracy = np.mean([curve(run)[1:] for run in seeds], axis=0).T
            axes.plot(uploaded / 1e6, 100 * accuracy, marker="o", markevery=[-1], label=row)
        axes.set(xlabel="uploaded by all sites, MB", ylabel="accuracy, %")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend(fontsize="x-small")
    figure.savefig(path, dpi=80)
