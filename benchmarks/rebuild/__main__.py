"""python -m benchmarks.rebuild DATA rows|visits|windows|images

Each cell is the mean distance from a record to the guess that is paired with it, in deviations, and
in brackets the number of records that are rebuilt.
"""

import sys
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np

from benchmarks.rebuild import cases, images
from benchmarks.rebuild.solving import Nearness
from benchmarks.tasks import config_of, print_table
from fedsift.config.settings import Config, Settings
from fedsift.data.federation import open_federation

Table = Iterator[list[object]]
UNGUARDED: Config = {"min-class-size": 1}
_HEADER = ["attack", "baseline", "attack, unguarded"]


def rows(data: Path, folders: Iterator[Path]) -> Table:
    federations = {}
    for task, victim in (
        ("heart", "cleveland"),
        ("heart", "switzerland"),
        ("gusto-small", "site-1"),
    ):
        root = Path(str(config_of(task, data)["data"]))
        sites = {path.name: path for path in sorted(root.iterdir())}
        federations[f"`{task}`, {victim}"] = {victim: sites[victim]} | sites
    for size in (3, 5, 10, 20, 50, 100, 200):
        federations[f"made up, {size}"] = cases.with_others(
            cases.made_up(size, size), next(folders)
        )

    yield ["site", "training rows", "equations", *_HEADER]
    for title, sites in federations.items():
        found, bare = (cases.in_a_run(sites, next(folders), c) for c in ({}, UNGUARDED))
        yield [
            title,
            found.rows,
            found.equations,
            *_cells(found.on_sums(), found.baseline(), bare.on_sums(starts=1)),
        ]


def visits(_: Path, folders: Iterator[Path]) -> Table:
    yield ["rows at first", "new at each visit", "visits", *_HEADER]
    for first, step, times in ((30, 1, 30), (60, 16, 3), (300, 16, 2)):
        sizes = range(first, first + step * times + 1, step)
        table = cases.made_up(sizes[-1], step)
        found, bare = (
            cases.over_visits(table, sizes, next(folders), config) for config in ({}, UNGUARDED)
        )
        results = found.on_sums(first), found.baseline(first), bare.on_sums(first, starts=1)
        yield [first, step, times, *_cells(*results)]


def windows(data: Path, folders: Iterator[Path]) -> Table:
    yield ["task", "window", "a class", *_HEADER]
    for task, each in (("GunPoint", 3), ("GunPoint", 8), ("Libras", 3), ("myo", 3), ("har", 3)):
        federation = open_federation(Settings.of(config_of(task, data)))
        site = federation.samples(federation.names[0])
        members = [np.flatnonzero(site.kinds == kind) for kind in range(2)]
        chosen = [rows[np.linspace(0, len(rows) - 1, each).astype(int)] for rows in members]
        signals = next(iter(site.columns.values())).values[np.concatenate(chosen)]
        found, (bare, _) = (
            cases.of_windows(signals, np.repeat([0, 1], each), next(folders), config)
            for config in ({}, UNGUARDED)
        )
        yield [f"`{task}`", " x ".join(map(str, signals.shape[1:])), each, *_cells(*found, bare)]


def pictures(data: Path, _: Iterator[Path]) -> Table:
    yield ["task", *_HEADER[:2]]
    settings = Settings.of(config_of("busi", data))
    federation = open_federation(settings)
    site = max(map(federation.samples, federation.names), key=len)
    chosen = site.columns["image"].values[site.kinds == np.bincount(site.kinds).argmax()][:3]
    yield ["`busi`", *_cells(*images.attack([*chosen], settings.embedder))]


def _cells(*results: Nearness) -> list[str]:
    return [f"{result.distance:.2f} ({result.rebuilt})" for result in results]


if __name__ == "__main__":
    folder, name = sys.argv[1:]
    table = {"rows": rows, "visits": visits, "windows": windows, "images": pictures}[name]
    with tempfile.TemporaryDirectory() as scratch:
        lines = table(Path(folder), (Path(scratch, str(number)) for number in count()))
        print_table([*map(str, next(lines))], lines)
