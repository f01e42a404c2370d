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
from fedsift.inference import comparing
from fedsift.inference.events import Event, Place, Smoother

Rows = Iterator[list[object]]
DRAWS = 3
"""Of random samples, at each site."""


def _arrays(samples: Samples) -> dict[str, object]:
    return {name: column.values for name, column in samples.columns.items()}


def labels(data: Path) -> Rows:
    """Every third site has no labels, in three turns. From the shared model, it may get ten."""
    for task in ("gas", "myo", "har"):
        config = config_of(task, data) | {"rounds": 0}
        federation = open_federation(Settings.of(config))
        right, tested = [], 0
        for turn in range(3):
            new = federation.names[turn::3]
            out = run(f"device/{task}", config | {"unlabelled-sites": ",".join(new), "accept": "*"})
            for samples in map(federation.samples, new):
                right.append(_right_answers(out[2] / "model", samples))
                tested += len(samples.test_rows)
        _, random, asked = np.transpose(right)
        accuracies = (f"{100 * total / tested:.1f}" for total in np.sum(right, axis=0))
        yield [task, *accuracies, (asked > random).sum(), (asked < random).sum()]


def _right_answers(model: Path, samples: Samples) -> tuple[float, float, float]:
    """On the test samples: with no labels, with random ones, and with those asked for."""
    training, test = samples.take(samples.train_rows), samples.take(samples.test_rows)

    def right_with(site: fedsift.Site, rows: list[int]) -> int:
        if rows:
            site.label(rows, [training.labels[row][0] for row in rows])
        site.fit()
        return int(comparing.hits(site.predict(_arrays(test)), test).sum())

    with tempfile.TemporaryDirectory() as scratch:
        names = [f"site-{index}" for index in range(1 + DRAWS)]
        credentials.provision(Path(scratch), "localhost", None, names, [], [], {})
        asking, *drawing = (fedsift.Site(Path(scratch, "sites", n), model=model) for n in names)
        for site in (asking, *drawing):
            site.add(_arrays(training))
        without = right_with(asking, [])
        rng = np.random.default_rng(0)
        drawn = [right_with(site, rng.permutation(len(training))[:10].tolist()) for site in drawing]
        return without, float(np.mean(drawn)), right_with(asking, asking.to_label(10))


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
        header = ["task", "no labels", "10 at random", "10 from `to_label`"]
        print_table([*header, "sites where that is better", "worse"], labels(folder))
    else:
        header = ["task", "true events", "changes of answer", "events", "right, %", "smoothed"]
        print_table(header, events(folder))
