"""What a program on a device gets: samples that are worth labelling, and events.

OMP_NUM_THREADS=1 python -m benchmarks.device DATA labels|events
"""

import sys
import tempfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import numpy as np

import fedsift
from benchmarks.models import trained
from benchmarks.tasks import config_of, print_table, run
from fedsift.common import files
from fedsift.config.settings import Settings
from fedsift.data.federation import open_federation
from fedsift.data.samples import Samples
from fedsift.deploy import credentials
from fedsift.inference.events import Event, Place, Smoother

Rows = Iterator[list[object]]
NEW_SITES = 6
DRAWS = 3
"""Of random samples, at each site."""


def _arrays(samples: Samples) -> dict[str, object]:
    return {name: column.values for name, column in samples.columns.items()}


def labels(data: Path) -> Rows:
    """Some sites take no part. Each starts from the shared model, and may have ten labels."""
    for task in ("har", "myo", "gas"):
        config = config_of(task, data) | {"rounds": 0}
        federation = open_federation(Settings.of(config))
        new = federation.names[::3][:NEW_SITES]
        out = run(f"device/{task}", config | {"unlabelled-sites": ",".join(new)})[2]
        hits: dict[str, list[bool]] = {"none": [], "random": [], "asked": []}
        for name in new:
            samples = federation.samples(name)
            for way, draw in [("none", 0), ("asked", 0), *(("random", at) for at in range(DRAWS))]:
                hits[way] += _hits_after_labelling(out / "model", samples, way, draw)
        yield [task, *(f"{100 * np.mean(right):.1f}" for right in hits.values())]


def _hits_after_labelling(model: Path, samples: Samples, way: str, draw: int) -> list[bool]:
    training, test = samples.take(samples.train_rows), samples.take(samples.test_rows)
    with tempfile.TemporaryDirectory() as scratch:
        credentials.provision(Path(scratch), "localhost", None, ["new"], [], [], {})
        site = fedsift.Site(Path(scratch, "sites", "new"), model=model)
        site.add(_arrays(training))
        site.fit()
        if way != "none":
            drawn = np.random.default_rng(draw).permutation(len(training))[:10].tolist()
            chosen = site.to_label(10) if way == "asked" else drawn
            site.label(chosen, [training.labels[row][0] for row in chosen])
            site.fit()
        answers = site.predict(_arrays(test)).labels
    return [(answer,) == label for answer, label in zip(answers, test.labels, strict=True)]


def events(data: Path) -> Rows:
    """Each site's test windows, in their order, are taken as one recording."""
    for task in ("demo", "har", "myo"):
        out, sites = trained(task, "sift", data)
        counts, hits = np.zeros(3, int), np.zeros(2)
        for name, site in sites.items():
            test = site.take(site.test_rows)
            model = fedsift.load(out / "sites" / files.folder_name(name) / "model")
            found, smoother = model.predict(_arrays(test)), Smoother(0.5)
            stretches: list[Event] = []
            for index, row in enumerate(found.probabilities.tolist()):
                place = Place("", str(index), str(index))
                stretches += smoother.add(place, dict(zip(model.classes, row, strict=True)))
            smoothed = [
                event.prediction
                for event in [*stretches, *smoother.close()]
                for _ in range(int(event.start), int(event.end) + 1)
            ]
            truth = [label for (label,) in test.labels]
            counts += [len([*groupby(answers)]) for answers in (truth, found.labels, smoothed)]
            hits += [np.sum(np.array(answers) == truth) for answers in (found.labels, smoothed)]
        tested = sum(len(site.test_rows) for site in sites.values())
        yield [task, *counts, *(f"{100 * right / tested:.1f}" for right in hits)]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if sys.argv[2] == "labels":
        print_table(["task", "no labels", "10 at random", "10 from `to_label`"], labels(folder))
    else:
        header = ["task", "true events", "changes of answer", "events", "right, %", "smoothed"]
        print_table(header, events(folder))
