"""The tasks that the tables report on, as settings, and a way to run one."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsift.config.settings import DEMO, Config, Settings
from fedsift.data.columns import Column
from fedsift.data.federation import open_federation, prepare
from fedsift.data.reading.arrays import write_npz
from fedsift.data.samples import Samples
from fedsift.deploy.embedded import EmbeddedGrid, run_embedded, simulated_nodes
from server_app.catalogue import configure

Columns = dict[str, Column]

SCRATCH = Path("runs/benchmarks")
_FEW: Config = {"labels-per-class": 3, "keep-unlabelled": True}
_AS_THEY_ARE = (
    "heart",
    "wisdm",
    "gas",
    "myo",
    "dsa",
    "meld",
    "ptb-xl",
    "pacs",
    "busi",
    "imagenette",
    "utd",
    "cwru",
)
SERIES = (
    *("ACSF1", "ArrowHead", "Epilepsy", "GunPoint"),
    *("JapaneseVowels", "Libras", "OSULeaf", "RacketSports"),
)
_ONE_FILE = {
    # The label's column, the site's, one to leave out, and the rows to keep
    "gusto": ("day30", "regl", "grps", "grps > 0"),
    "gusto-small": ("day30", "grps", "regl", "grps <= 24"),
    "beijing": ("level", "station", "pm25", "month > 0"),
}
TASKS: dict[str, tuple[str, Config]] = {
    **{name: (name, {}) for name in _AS_THEY_ARE},
    **{f"{name}-few": (name, _FEW) for name in ("dsa", "myo", "wisdm", "gas")},
    "pacs-few": ("pacs", _FEW | {"labels-per-class": 2, "min-class-size": 2}),
    **{name: (f"series/{name}", {}) for name in SERIES},
    **{name: (name.removesuffix("-small"), {}) for name in _ONE_FILE},
    "har": ("uci-har", {}),
    "har-few": ("uci-har", _FEW),
    "har-some": ("uci-har", {"classes-per-site": 3, "prior": "uniform"}),
    "dsa-turned": ("dsa", {"classes-per-site": 10, "prior": "uniform"}),
    "dsa-turned-few": ("dsa", {"labels-per-class": 3}),
    "dsa-uneven": ("dsa", {"labels-per-class": 5}),
    "demo": ("watch", DEMO),
}


def config_of(task: str, data: Path, fold: int | None = None) -> Config:
    """`data` holds a folder for each data set that `TASKS` names.

    The signals' split is by time, and no seed changes it. So for development, a `fold` from 0 to 4
    throws the test samples away and holds out that fifth of the rest.
    """
    name, config = TASKS[task]
    if fold is not None and "labels-per-class" in config:
        fold = 4  # in the others, the few labelled samples lie right beside the held-out ones
    source = name if name == "watch" else str(data / name)
    if name == "dsa" or (fold is not None and name in ("uci-har", "watch")):
        source = _written(source, _ALTERED.get(task, _unchanged), fold)
    if task in _ONE_FILE:
        source = _by_site(task, data / name / f"{name}.csv")
    return {**config, "data": source}


def _by_site(task: str, file: Path) -> str:
    """One table as a folder with a samples.csv for each site."""
    label, site, unwanted, kept = _ONE_FILE[task]
    folder = SCRATCH / "data" / f"{task}-{_digest([_ONE_FILE[task], _stamps(file)])}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        table = (
            pd.read_csv(file).query(kept).drop(columns=unwanted).rename(columns={label: "label"})
        )
        for name, rows in table.groupby(site):
            (draft / f"site-{name}").mkdir()
            rows.drop(columns=site).to_csv(draft / f"site-{name}/samples.csv", index=False)
        draft.rename(folder)
    return str(folder)


def _unchanged(columns: Columns, site: int, sites: int) -> Columns:
    return columns


def _turned(columns: Columns, site: int, sites: int) -> Columns:
    """Every other site's leg units have half a turn about z. The last two sites lack arm units."""
    columns = dict(columns)
    if site % 2:
        for leg in ("left_leg", "right_leg"):
            columns[leg] = Column.of_array(np.array(columns[leg].values) * ([-1, -1, 1] * 3))
    if site >= sites - 2:
        del columns["left_arm"], columns["right_arm"]
    return columns


def _uneven(columns: Columns, site: int, sites: int) -> Columns:
    """Limbs lose the magnetometer, and left ones the gyroscope, so encoders differ in size."""
    channels = {"torso": 9, "right_arm": 6, "right_leg": 6, "left_arm": 3, "left_leg": 3}
    return {
        name: Column.of_array(np.array(column.values)[..., : channels[name]])
        for name, column in columns.items()
    }


_ALTERED = {"dsa-turned": _turned, "dsa-turned-few": _turned, "dsa-uneven": _uneven}


@cache
def _written(source: str, alter: Callable[[Columns, int, int], Columns], fold: int | None) -> str:
    """The sites as .npz files with the last fifth of each class, in time, as the test part."""
    made_by = _digest([_code(), source, alter.__name__, fold, _stamps(Path(source))])
    folder = SCRATCH / "data" / f"{Path(source).name}-{made_by}"
    if folder.exists():
        return str(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=folder.parent))
    federation = open_federation(Settings(data=source))
    for index, name in enumerate(federation.names):
        site = _split_by_time(federation.readers[name]())
        if fold is not None:
            rows = [[r for r in site.train_rows if site.labels[r] == (c,)] for c in site.classes]
            ending_in_fold = [
                np.roll(members, -(len(members) * (fold + 1) // 5)) for members in rows
            ]
            site = _split_by_time(site.take(np.concatenate(ending_in_fold)))
        columns = alter(site.columns, index, len(federation.names))
        write_npz(draft / f"{name}.npz", replace(site, columns=columns))
    draft.rename(folder)
    return str(folder)


def _split_by_time(site: Samples) -> Samples:
    in_order = np.arange(len(site))[:, None] + [0, 1]
    spans = in_order if site.spans is None else site.spans
    return prepare(replace(site, test=None, spans=spans), "", 0)


def run(label: str, config: Config) -> tuple[dict[str, Any], list[dict[str, Any]], Path]:
    """The summary, history and folder of a run.

    One that has finished is used again only if its code, libraries, settings and data are the same.
    """
    data = Path(str(config["data"]))
    settings = configure(config).config()  # with the defaults, so that tables can share a run
    made_by = _digest([_code(), sorted(settings.items()), _stamps(data)])
    out = SCRATCH / label / f"seed-{config.get('seed', 0)}-{made_by}"
    if not (out / "summary.json").exists():
        logging.getLogger("fedsift").setLevel(logging.ERROR)
        config = {**config, "out": str(out), "resume": True}
        run_embedded(
            config, EmbeddedGrid(simulated_nodes(config, "client_app:app")), "server_app:app"
        )
    history = [json.loads(line) for line in (out / "history.jsonl").read_text().splitlines()]
    return json.loads((out / "summary.json").read_text()), history, out


@cache
def _code() -> str:
    """A digest of every source file that a run could import, and of the libraries' versions."""
    root = Path(__file__).parents[1]
    folders = ("benchmarks", "client_app", "fedsift", "server_app", "strategies")
    sources = [
        path.read_bytes() for name in folders for path in sorted((root / name).rglob("*.py"))
    ]
    return _digest(
        [sources, sorted(f"{package.name} {package.version}" for package in distributions())]
    )


def _stamps(data: Path) -> list[tuple[str, int, int]]:
    paths = sorted(path for path in [data, *data.rglob("*")] if path.is_file())
    return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]


def _digest(values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, each row as soon as it is known."""
    print("| " + " | ".join(header) + " |\n|" + "---|" * len(header), flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
