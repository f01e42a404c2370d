"""Writes what commit 0f3d7d2 stores, from made-up data.

Copy this folder into that commit's tests, and run there:

    python -m tests.release.write_format_3 ARCHIVE.zip

Every path in the archive is relative, and no key of a site or an authority is in it.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from fedsift.embedded import EmbeddedGrid

import fedsift
from fedsift.privacy import noise
from tests.release.cases import seed_noise
from tests.release.write_format_1 import CLASSES, TEXT, write_data
from tests.support.runs import cli_main, deployed, request_in, run
from tests.support.visits import Fleet

NOISE = {"epsilon": 200, "classes": ",".join(CLASSES)}
TABLE = {"ignore": "note"}
SMALL_TEXT = {"ignore": "age,pulse", **TEXT}
MODELS = {
    "sift": ("one-signal", {}),
    "table-and-text": ("listing", TEXT),
    "several-labels": ("several", {}),
    "noised": ("signals", NOISE | {"rounds": 0}),
    "noised-table": ("listing", NOISE | TABLE | {"rounds": 0}),
    "class-means": ("listing", TABLE | {"fusion": "linear"}),
    "weighted": ("listing", TEXT | {"strategy": "fedavg", "fusion": "weighted"}),
    "forest": ("listing", TEXT | {"strategy": "mfedmc"}),
    "joint": ("listing", TEXT | {"strategy": "mmfed"}),
}
STOPPED = {
    # The settings, and the request at whose second reply the coordinator stops.
    "sift": (SMALL_TEXT | {"rounds": 3}, ("Offer", "round", 2)),
    "class-means": (TABLE | {"rounds": 3, "fusion": "linear"}, ("Offer", "round", 2)),
    "fedprox": (TABLE | {"rounds": 3, "strategy": "fedprox"}, ("Offer", "round", 2)),
    "scaffold": (TABLE | {"rounds": 3, "strategy": "scaffold"}, ("Offer", "round", 2)),
    "pacfl": (TABLE | {"rounds": 3, "strategy": "pacfl", "pacfl.rank": 2}, ("Offer", "round", 2)),
    "harmony": (TEXT | {"rounds": 3, "strategy": "harmony"}, ("Offer", "round", 2)),
    "masked-adding": (SMALL_TEXT | {"rounds": 0, "secure-sum": True}, ("Add", "stage", 2)),
    "masked-confirming": (SMALL_TEXT | {"rounds": 0, "secure-sum": True}, ("Confirm", "stage", 2)),
    "noised": (TABLE | NOISE | {"rounds": 0}, ("Add", "stage", 4)),
}
FINISHED = {
    "sift": SMALL_TEXT | {"rounds": 1},
    "masked": SMALL_TEXT | {"rounds": 0, "secure-sum": True},
}
STANDING = {"standing": TABLE, "standing-noised": TABLE | NOISE}


def stopping(kind, field, value):
    seen = []

    def stopped(node):
        def handle(message):
            reply, request = node(message), request_in(message)
            if type(request).__name__ == kind and getattr(request, field) == value:
                seen.append(request)
                if len(seen) == 2:
                    raise KeyboardInterrupt
            return reply

        return handle

    return lambda nodes: EmbeddedGrid({number: stopped(node) for number, node in nodes.items()})


def answers(model, data):
    predictions = fedsift.load(model).predict(data)
    return {
        "data": str(data),
        "labels": predictions.labels,
        "probabilities": predictions.probabilities.astype("f8").round(5).tolist(),
        "unfamiliar": predictions.unfamiliar.tolist(),
    }


def write_models():
    expected = {}
    for name, (data, settings) in MODELS.items():
        out = run(data, settings | {"out": f"scratch/{name}"}).out
        shutil.copytree(out / "sites/a/model", f"models/{name}")
        expected[name] = answers(f"models/{name}", sorted(Path(data).iterdir())[1])
    shutil.copytree("scratch/table-and-text/model", "models/shared")
    expected["shared"] = answers("models/shared", "listing/b")
    cli_main("adapt", "models/shared", "listing/b", "--out", "scratch/adapted")
    return expected, answers("scratch/adapted", "listing/c")


def write_runs():
    expected = {}
    for name, (settings, stop) in STOPPED.items():
        config = settings | {"out": f"runs/{name}"}
        with suppress(KeyboardInterrupt):
            run("listing", config, grid=stopping(*stop))
        whole = run("listing", settings | {"out": f"scratch/whole-{name}"})
        expected[name] = {"config": config, "summary": whole.summary}
    return expected


def write_finished():
    configs = {name: settings | {"out": f"finished/{name}"} for name, settings in FINISHED.items()}
    for config in configs.values():
        run("listing", config)
    return configs


def write_standing():
    """In each, three sites have visited twice. In the first, a fourth was erased."""
    shutil.copytree("listing", "visitors")
    shutil.copytree("listing/a", "visitors/gone")
    expected = {}
    for name, settings in STANDING.items():
        fleet = Fleet("visitors", name, **settings)
        if name == "standing":
            fleet.visit("gone")
            fleet.erase("gone")
            shutil.rmtree(fleet.store("gone"))
        fleet.visit(*"abcabc", allow_code=True)

        # What one more turn gives, in a copy.
        for folder in (name, f"{name}-stores"):
            shutil.copytree(folder, f"scratch/{folder}")
        copy = Fleet("visitors", f"scratch/{name}", **settings)
        copy.visit(*"abc", allow_code=True)
        models = {"shared": copy.out / "model", "site": copy.store("a") / "model"}
        expected[name] = {"config": settings, "summary": copy.summary}
        expected[name] |= {kind: answers(folder, "listing/b") for kind, folder in models.items()}
    return expected


def write_held_store():
    """Site a approved one study and took part in it. Another study waits."""
    owners = deployed("listing")
    owners[0]["hold"] = True
    config = SMALL_TEXT | {"rounds": 1, "sites": 3, "quorum": 1.0, "wait": 0.1}
    for owner in owners:
        owner["allow-code"] = True
    with suppress(fedsift.RunError):
        run("listing", config | {"out": "scratch/held"}, owners=owners)
    (study,) = Path("stores/a/held").iterdir()
    cli_main("approve", "stores/a", study.name)
    run("listing", config | {"out": "approved"}, owners=owners)
    with suppress(fedsift.RunError):
        run("listing", config | {"out": "scratch/other", "seed": 1}, owners=owners)
    return config


def main(archive):
    noise.discrete_gaussian = seed_noise()
    write_data()
    Path("one-signal").mkdir()
    for path in Path("signals").iterdir():
        arrays = dict(np.load(path))
        del arrays["gyro"]
        np.savez(f"one-signal/{path.name}", **arrays)

    models, adapted = write_models()
    expected = {
        "models": models,
        "adapted": adapted,
        "runs": write_runs(),
        "finished": write_finished(),
        "standing": write_standing(),
        "approved": write_held_store(),
    }
    Path("expected.json").write_text(json.dumps(expected))
    cli_main("provision", "keys", "--host", "localhost", "--site", "a", "--site", "b")

    # A model is most of a store's size, and only one site's is needed to test that it opens.
    large = [*Path().glob("standing*-stores/[bc]/model"), *Path().glob("runs/*/sites/*/model")]
    for folder in ["scratch", *large]:
        shutil.rmtree(folder)
    for unwanted in [*Path("keys").rglob("*.key"), *Path().rglob("report.html")]:
        unwanted.unlink()
    shutil.make_archive(str(archive.with_suffix("")), "zip")


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        os.environ["FEDSIFT_CACHE"] = cache
        os.chdir(folder)
        main(target)
