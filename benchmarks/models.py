"""Unfamiliar samples, and exported models.

OMP_NUM_THREADS=1 python -m benchmarks.models DATA unfamiliar|export
"""

import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from PIL import Image

import fedsift
from benchmarks.tasks import config_of, print_table, run
from fedsift.common import files
from fedsift.common.records import Array
from fedsift.common.words import size
from fedsift.config.settings import Config, Settings
from fedsift.data.columns import Column
from fedsift.data.federation import open_federation
from fedsift.data.formats.images import read_image
from fedsift.data.formats.names import walk
from fedsift.data.samples import Samples
from fedsift.export import export
from fedsift.models.model import Model
from fedsift.storage.models import open_model

Rows = Iterator[list[object]]
RUNS: dict[str, Config] = {"sift": {"rounds": 0}, "fedavg": {"strategy": "fedavg", "rounds": 3}}
FAULTS = ("noise", "other units", "turned", "stuck", "spikes", "age 670", "photographs", "black")


def trained(task: str, strategy: str, data: Path) -> tuple[Path, dict[str, Samples]]:
    """A run's folder, and each site's samples."""
    config = config_of(task, data) | RUNS[strategy]
    federation = open_federation(Settings.of(config))
    sites = {name: federation.samples(name) for name in federation.names}
    return run(f"models/{task}", config)[2], sites


def arrays(samples: Samples, model: Model) -> dict[str, Any]:
    return {
        name: [*map(read_image, c.values)]
        if c.kind == "image"
        else c.aligned(model.shapes[name]).values
        for name, c in samples.columns.items()
    }


def faults(column: Column, values: Any, data: Path) -> Iterator[tuple[str, Any]]:
    """A sensor is turned by a quarter about each of its axes, both ways."""
    rng = np.random.default_rng(0)
    if column.kind == "image":
        yield "noise", [rng.integers(0, 256, (224, 224), "u1")]
        yield "black", [Image.new("L", (224, 224))]
        yield "photographs", [*rng.choice(np.array(walk(data / "imagenette", ["*.csv"])), 5)]
        return
    yield "noise", rng.normal(np.nanmean(values), np.nanstd(values), values.shape)
    yield "other units", 9.81 * values
    if "age" in column.channels:
        yield "age 670", np.where(np.array(column.channels) == "age", 670, values)
    if column.kind != "signal":
        return
    stuck, spiked = values.copy(), values.copy()
    stuck[..., 0] = values[:, :1, 0]
    spiked[:, ::25, 0] += 6 * np.nanstd(values[..., 0])
    yield from (("stuck", stuck), ("spikes", spiked))
    if values.shape[2] % 3:
        return
    for one, other in ((0, 1), (1, 2), (2, 0)):
        for sign in (1, -1):
            turned = values.reshape(*values.shape[:2], -1, 3).copy()
            turned[..., [one, other]] = turned[..., [other, one]] * [sign, -sign]
            yield "turned", turned.reshape(values.shape)


def unfamiliar(data: Path) -> Rows:
    tasks = [(task, "sift") for task in ("busi", "heart", "har", "dsa", "myo", "demo", "har-some")]
    for task, strategy in [*tasks, *((task, "fedavg") for task in ("busi", "heart", "har"))]:
        out, sites = trained(task, strategy, data)
        tests = {name: s.take(s.test_rows) for name, s in sites.items() if len(s.test_rows)}
        for shared in (False, True):
            flags: dict[str, list[bool]] = defaultdict(list)
            for name, test in tests.items():
                folder = out / ("model" if shared else f"sites/{files.folder_name(name)}/model")
                model, opened = fedsift.load(folder), open_model(folder)
                test = test.take(range(0, len(test), max(len(test) // 40, 1)))
                given = arrays(test, opened)
                by_modality = (
                    faults(c.aligned(opened.shapes[m]), given[m], data)
                    for m, c in test.columns.items()
                )
                cases = [("held out", given)] + [
                    (alike[0][0], {m: values for m, (_, values) in zip(given, alike, strict=True)})
                    for alike in zip(*by_modality, strict=True)
                ]
                for fault, inputs in cases:
                    flags[fault] += np.asarray(model.predict(inputs).unfamiliar).tolist()
            shares = (
                f"{100 * np.mean(flags[f]):.0f}" if flags[f] else "" for f in ("held out", *FAULTS)
            )
            yield [task, strategy, "shared" if shared else "sites'", *shares]


def exported(data: Path) -> Rows:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    tasks = [(task, "sift") for task in ("demo", "har", "dsa", "myo", "heart", "wisdm", "busi")]
    for task, strategy in [*tasks, ("har", "fedavg")]:
        out, sites = trained(task, strategy, data)
        folder = out / "sites" / files.folder_name(next(iter(sites))) / "model"
        model, opened = fedsift.load(folder), open_model(folder)
        with tempfile.TemporaryDirectory() as scratch:
            export(folder, path := Path(scratch, "model.onnx"))
            length = path.stat().st_size
            session = onnxruntime.InferenceSession(path, options)
        ours, theirs, single = [], [], []
        for site in sites.values():
            if set(site.columns) == set(model.modalities):
                given = arrays(site, opened)
                for row in range(len(site))[:: max(len(site) // 100, 1)]:
                    single.append({m: np.asarray(v[row], "f4")[None] for m, v in given.items()})
        for row, sample in enumerate(single):
            if len(sample) > 1 and row % 2:  # with a modality missing
                sample = sample | {min(sample): sample[min(sample)] * np.nan}
            ours.append(session.run(["probabilities"], sample)[0][0])
            theirs.append(model.predict(sample).probabilities[0])
        dimmed = np.float32(np.random.default_rng().uniform(0.5, 0.9))  # so that no cache has them
        fresh = [{m: dimmed * v for m, v in sample.items()} for sample in single[:50]]
        slow = _milliseconds(model.predict, fresh)
        fast = _milliseconds(lambda sample, session=session: session.run(None, sample), fresh)  # type: ignore[misc]
        same = 100 * np.mean(np.argmax(ours, axis=1) == np.argmax(theirs, axis=1))
        gap = np.abs(np.subtract(ours, theirs)).max()
        yield [
            task,
            strategy,
            size(length),
            len(single),
            f"{gap:.0e}",
            f"{same:.1f}",
            f"{slow:.2f}",
            f"{fast:.2f}",
            f"{slow / fast:.1f}",
        ]


def _milliseconds(
    answer: Callable[[dict[str, Array]], object], samples: list[dict[str, Array]]
) -> float:
    times = []
    for sample in samples:
        began = time.process_time()
        answer(sample)
        times.append(1000 * (time.process_time() - began))
    return median(times)


if __name__ == "__main__":
    folder, table = sys.argv[1:]
    if table == "unfamiliar":
        print_table(["task", "strategy", "models", "held out", *FAULTS], unfamiliar(Path(folder)))
    else:
        header = ["task", "strategy", "file", "samples", "largest gap", "same class, %"]
        print_table([*header, "predict, ms", "ONNX, ms", "times"], exported(Path(folder)))
