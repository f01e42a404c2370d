"""Every strategy, level of privacy and way of running, on small generated data.

To record some cases anew, or with no names all:

    python -m tests.release.cases tests/release/results.json [NAME...]
"""

import json
import logging
import os
import sys
import tempfile
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import pandas as pd

import fedsift
from fedsift.privacy import noise
from server_app.catalogue import BUILT_IN
from tests.support.data import CLASSES, waves, write_images
from tests.support.runs import cli_main, deployed, run
from tests.support.visits import Fleet

SITES = [f"s{index}" for index in range(6)]
LEVELS = {
    "plain": {},
    "masked": {"secure-sum": True},
    "noised": {"epsilon": 50},
    "masked and noised": {"secure-sum": True, "epsilon": 50},
}
SCORES = ["rounds", "accuracy", "alone_accuracy", "majority_accuracy", "macro_f1", "auc"]
WIDE_EMBEDDER = {"embedder": "tests.support.models:wide", "precision": "float32"}


def write_signals():
    """Every second site wears its sensor turned. One lacks a class, and one a modality."""
    Path("signals").mkdir()
    for index, site in enumerate(SITES):
        rng = np.random.default_rng(index)
        labels = np.resize([0, 1] if index == 4 else [0, 1, 2], 45)
        arrays = {
            "acc": waves(rng, labels, noise=2.5) * (-1) ** index,
            "label": np.array(CLASSES)[labels],
        }
        if index != 5:
            arrays["gyro"] = waves(rng, labels, channels=2, noise=4)
        np.savez(f"signals/{site}.npz", **arrays)


def write_tables():
    """With categories, gaps and patients who have two rows. The last site has no labels."""
    for index, site in enumerate(SITES[:4]):
        rng = np.random.default_rng(index)
        labels = np.arange(120) // 2 % 3
        table = pd.DataFrame(
            {
                "group": np.arange(120) // 2,
                "age": rng.normal(50 + 8 * labels + 3 * index, 10).round(),
                "pulse": rng.normal(70 + 15 * (labels == 1), 9).round(1),
                "pain": np.where(rng.random(120) < 0.2 + 0.3 * labels, "sharp", "dull"),
            }
        )
        table.loc[::9, "pulse"] = np.nan
        if index < 3:
            table["label"] = np.array(CLASSES)[labels]
        Path("tables", site).mkdir(parents=True)
        table.to_csv(f"tables/{site}/samples.csv", index=False)


def write_several_labels():
    Path("several").mkdir()
    for index, site in enumerate(SITES[:3]):
        rng = np.random.default_rng(index)
        targets = rng.random((90, 3)) < 0.4
        values = 2 * targets + rng.normal(size=(90, 3))
        np.savez(f"several/{site}.npz", lab=values.astype("f4"), label=targets, classes=CLASSES)


def write_pictures():
    write_images(Path("images"), {"s0": [0, 1], "s1": [1, 2], "s2": [0, 2]})


WRITERS = {
    "signals": write_signals,
    "tables": write_tables,
    "several": write_several_labels,
    "images": write_pictures,
}


def every_case():
    """By name: the way of running, the data and the settings."""
    cases = {name: ("simulated", "signals", {"strategy": name}) for name in BUILT_IN}
    classes = {"classes": ",".join(CLASSES)}
    for level, settings in LEVELS.items():
        for data in ("signals", "tables", "several"):
            cases[f"{data}, {level}"] = "simulated", data, settings | {"rounds": "auto"}
        cases[f"deployed, {level}"] = "deployed", "tables", settings | classes | {"rounds": 0}
    for data in ("signals", "tables", "several"):
        cases[f"visits, {data}"] = "visits", data, {}
        cases[f"visits, {data}, noised"] = "visits", data, LEVELS["noised"] | classes
    for strategy in ("sift", "fedavg"):
        for fusion in ("weighted", "linear", "forest", "sum"):
            settings = {"strategy": strategy, "fusion": fusion, "encoder": "head"}
            cases[f"{strategy}, {fusion}"] = "simulated", "signals", settings | {"prior": "uniform"}
    others = {
        "sift, a network": ("signals", {"encoder": "cnn"}),
        "sift, a budget": ("signals", {"budget-up": "30kB", "budget-down": "60kB"}),
        "fmcl, tables": ("tables", {"strategy": "fmcl", "codec": "int8"}),
        "fedavg, several": ("several", {"strategy": "fedavg", "fusion": "weighted"}),
        "mfedmc, several": ("several", {"strategy": "mfedmc"}),
        "pacfl, raw": ("signals", {"strategy": "pacfl", "pacfl.embedder": False, "pacfl.rank": 2}),
        "images": ("images", WIDE_EMBEDDER),
        "images, masked": ("images", WIDE_EMBEDDER | {"secure-sum": True, "rounds": 0}),
        "images, noised": ("images", WIDE_EMBEDDER | {"epsilon": 500, "rounds": 0}),
        "images, fecfl": ("images", WIDE_EMBEDDER | {"strategy": "fecfl", "fecfl.embedder": False}),
    }
    return cases | {name: ("simulated", *case) for name, case in others.items()}


CASES = every_case()


def seed_noise():
    rng = np.random.default_rng(0)
    return lambda count, sigma: rng.normal(0, sigma, count).round().astype("i8")


def result_of(name):
    """Runs a case in the current folder."""
    way, data, settings = CASES[name]
    WRITERS[data]()
    if way == "visits":
        fleet = Fleet(data, **settings)
        sites = sorted(path.stem for path in Path(data).iterdir())
        fleet.visit(*sites, *sites, allow_code=True)
        out, store = fleet.out, fleet.store("s0")
    elif way == "deployed":
        owners = [owner | {"allow-code": True} for owner in deployed(data)]
        out = run(data, settings | {"sites": len(owners)}, owners=owners).out
        store = Path("stores/s0")
    else:
        out = run(data, settings).out
        store = out / "sites/s0"

    summary = json.loads((out / "summary.json").read_text())
    result = {key: summary[key] for key in [*SCORES, "groups", "confusion", "bytes_up"]}
    result["epsilon"] = summary.get("privacy", {}).get("epsilon")
    result["notes"] = summary["notes"]

    elsewhere = sorted(Path(data).iterdir())[1]
    models = {"site": store / "model"}
    if (out / "model").exists():
        cli_main("adapt", out / "model", elsewhere, "--out", "adapted")
        models |= {"shared": out / "model", "adapted": Path("adapted")}
    for kind, folder in models.items():
        predictions = fedsift.load(folder).predict(elsewhere)
        result[kind] = predictions.probabilities[:12].astype("f8").round(4).tolist()
        result[f"{kind} flags"] = int(predictions.unfamiliar.sum())
    return result


def record(path, names):
    logging.getLogger("fedsift").setLevel(logging.ERROR)
    results = json.loads(path.read_text()) if path.exists() else {}
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            os.environ["FEDSIFT_CACHE"] = f"{folder}/cache"
            noise.discrete_gaussian = seed_noise()
            results[name] = result_of(name)
    lines = [f"{json.dumps(name)}: {json.dumps(result)}" for name, result in results.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute(), sys.argv[2:] or CASES)
