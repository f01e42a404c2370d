"""False alarms, and faults that are found, under `task=anomaly`.

OMP_NUM_THREADS=1 python -m benchmarks.anomalies DATA rates|skab|sharing
"""

import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import fedsift
from benchmarks.tasks import config_of, print_table, run
from fedsift.common.words import percent

Rows = Iterator[list[object]]
NORMAL = {
    "gusto-small": "0",
    "heart": "healthy",
    "wisdm": "walking",
    "gas": "ethanol",
    "har": "walking",
    "myo": "neutral",
    "beijing": "good",
}
"""Each task's class that stands for normal. The others stand for faults."""
LATER = ("wisdm", "har", "myo", "beijing")
"""The tasks whose test samples were recorded after their training samples."""
SKAB_TRAINING = 400
"""Rows at the start of each recording, by SKAB's protocol. The rest are scored, row by row."""


def rates(data: Path) -> Rows:
    for task, normal in NORMAL.items():
        config = config_of(task, data) | {"task": "anomaly", "normal": normal}
        usual, loose = (
            run(f"anomalies/{task}", config | {"false-alarms": rate})[0] for rate in (0.01, 0.05)
        )
        yield [
            task,
            "later" if task in LATER else "random",
            *(percent(summary["false_alarms"]) for summary in (usual, loose)),
            percent(usual["faults_found"]),
            *(f"{usual[key]:.3f}" for key in ("alone_auc", "auc")),
        ]


def recordings(data: Path) -> dict[str, pd.DataFrame]:
    return {
        f"{path.parent.name}-{path.stem}": pd.read_csv(path, sep=";").drop(columns="changepoint")
        for path in sorted((data / "skab").glob("*/*.csv"))
    }


def trained(
    pumps: dict[str, pd.DataFrame], rows: dict[str, int], out: Path, **settings: Any
) -> Any:
    """A run on so many first rows of each recording, without their labels."""
    for name, count in rows.items():
        first = pumps[name][:count].drop(columns=["anomaly", "datetime"]).assign(split="train")
        (out / "data" / name).mkdir(parents=True)
        first.to_csv(out / "data" / name / "pump.csv", index=False)
    data = out / "data" if len(rows) > 1 else out / "data" / name
    return fedsift.run(data, task="anomaly", out=out / "run", **settings)


def scores_of(model: Any, pump: pd.DataFrame, window: int = 1) -> Any:
    """Each test row's score: its own, or that of the window that ends with it."""
    inputs = pump.drop(columns=["anomaly", "datetime"])[SKAB_TRAINING - window + 1 :]
    return model.predict(inputs).estimates["score"]


def skab(data: Path) -> Rows:
    pumps = recordings(data)
    faulty = np.concatenate([pump.anomaly[SKAB_TRAINING:] for pump in pumps.values()]) > 0
    yield ["always an alarm", *_rates(faulty, np.ones_like(faulty))]
    forms: dict[str, dict[str, Any]] = {
        "each row": {"sample": "row"},
        "windows of 16 rows": {"sample": "window", "window": 16, "stride": 1},
    }
    for title, form in forms.items():
        with tempfile.TemporaryDirectory() as scratch:
            result = trained(pumps, dict.fromkeys(pumps, SKAB_TRAINING), Path(scratch), **form)
            window = form.get("window", 1)
            scores = [scores_of(result.model(name), pumps[name], window) for name in pumps]
        yield [title, *_rates(faulty, np.concatenate(scores) > 1)]


def _rates(faulty: Any, alarms: Any) -> list[str]:
    f1 = 2 * (alarms & faulty).sum() / (alarms.sum() + faulty.sum())
    return [f"{f1:.2f}", percent(alarms[~faulty].mean()), percent(1 - alarms[faulty].mean())]


def sharing(data: Path) -> Rows:
    """Every fourth pump is new, in four turns. Then all are, and then none."""
    pumps = recordings(data)
    names = [*pumps]
    cases = {
        "20 rows, among pumps with 400": [(names[turn::4], 20, 400) for turn in range(4)],
        "20 rows, as all have": [(names, 20, 20)],
        "400 rows, as all have": [(names, 400, 400)],
    }
    for title, turns in cases.items():
        alone, shared = {}, {}
        for chosen, few, many in turns:
            with tempfile.TemporaryDirectory() as scratch:
                rows = dict.fromkeys(names, many) | dict.fromkeys(chosen, few)
                fleet = trained(pumps, rows, Path(scratch, "fleet"), sample="row")
                for name in chosen:
                    single = trained(pumps, {name: few}, Path(scratch, name), sample="row")
                    alone[name] = scores_of(single.model(name), pumps[name])
                    shared[name] = scores_of(fleet.model(name), pumps[name])
        faulty = {name: pumps[name].anomaly[SKAB_TRAINING:].to_numpy() > 0 for name in shared}
        for way, scores in (("alone", alone), ("shared", shared)):
            areas = [roc_auc_score(faulty[name], scores[name]) for name in faulty]
            alarms = np.concatenate([scores[name] > 1 for name in faulty])
            rates = _rates(np.concatenate([*faulty.values()]), alarms)
            yield [title, way, f"{np.mean(areas):.3f}", *rates]


if __name__ == "__main__":
    logging.getLogger("fedsift").addFilter(lambda record: record.levelno >= logging.ERROR)
    folder, table = Path(sys.argv[1]), sys.argv[2]
    errors = ["F1", "false alarms", "missed"]
    if table == "rates":
        header = ["task", "test samples", "false alarms at 1 %", "at 5 %", "faults found at 1 %"]
        print_table([*header, "AUC alone", "AUC"], rates(folder))
    elif table == "skab":
        print_table(["a sample is", *errors], skab(folder))
    else:
        print_table(["a pump has", "", "AUC", *errors], sharing(folder))
