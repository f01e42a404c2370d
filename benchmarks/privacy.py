"""What a secure sum and noise cost: python -m benchmarks.privacy DATA secure|noise [TASK ...]"""

import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.tasks import config_of, print_table, run
from fedsift import protocol
from fedsift.common.records import Array
from fedsift.common.words import size
from fedsift.config.settings import Config, Settings
from fedsift.data.federation import open_federation, reading_of
from fedsift.maths.labelling import ONE_LABEL
from fedsift.models import embedders
from fedsift.models.inputs import Inputs
from fedsift.privacy import accounting
from fedsift.schema import agreement, frame, tables
from strategies import Cohort, Grouping, Sift
from strategies.maths.grouping import one_group
from strategies.site.summaries import channel_moments

TASKS = {
    "secure": ("har", "har-some", "heart", "myo"),
    "noise": ("har-some", "heart", "busi", "myo"),
}
EPSILONS, SEEDS = (8, 3, 1), range(3)
Rows = Iterator[list[object]]


class OneGroup(Sift):
    def group(self, cohort: Cohort) -> Grouping:
        return one_group(len(cohort.sites), "As under a secure sum.")


def mean(summaries: list[dict[str, Any]], key: str = "accuracy") -> str:
    return f"{100 * fmean(each[key] for each in summaries):.1f}"


def secure(task: str, data: Path) -> Rows:
    seeds = SEEDS if task in ("heart", "har-some") else SEEDS[:1]  # the others' split is fixed
    ways: list[Config] = [{"strategy": "benchmarks.privacy:OneGroup"}, {"secure-sum": True}]
    plain, masked = (
        [
            run(f"privacy/{task}", config_of(task, data) | way | {"rounds": 0, "seed": s})[0]
            for s in seeds
        ]
        for way in ways
    )
    sent = [
        fmean(each["bytes_up"] / len(each["sites"]) for each in runs) for runs in (plain, masked)
    ]
    sites = len(plain[0]["sites"])
    yield [task, sites, mean(plain), mean(masked), *map(size, sent), f"{sent[1] / sent[0]:.1f}"]


def noise(task: str, data: Path) -> Rows:
    for epsilon in EPSILONS:
        configs = [config_of(task, data) | {"epsilon": epsilon, "seed": seed} for seed in SEEDS]
        shared, each = (
            [run(f"privacy/{task}", config | {"secure-sum": masked})[0] for config in configs]
            for masked in (True, False)
        )
        baseline = f"{100 * fmean(noisy_fedavg(Settings.of(config)) for config in configs):.1f}"
        sent = size(fmean(one["bytes_up"] / len(one["sites"]) for one in shared))
        yield [
            task,
            epsilon,
            mean(shared, "alone_accuracy"),
            mean(shared),
            mean(each),
            baseline,
            sent,
        ]


def noisy_fedavg(settings: Settings) -> float:
    """A head on the same narrow embeddings: one clipped step a round, under a secure sum.

    It is flattered. Its scales are exact and free, and so is the choice of its rounds and learning
    rate, by training accuracy. Under `prior=local` each site adds its own class prior.
    """
    assert settings.epsilon != "none"
    sites, rng = _features(settings), np.random.default_rng(settings.seed)
    points, targets = (np.concatenate([site[at] for site in sites]) for at in (0, 1))
    priors = [ONE_LABEL.log_prior(site[1]) * (settings.prior == "local") for site in sites]
    offsets = np.concatenate(
        [np.tile(p, (len(s[0]), 1)) for p, s in zip(priors, sites, strict=True)]
    )
    rho, spare = (
        accounting.rho_of(settings.epsilon, settings.delta),
        len(sites) / (len(sites) - len(sites) // 3),
    )
    lengths = np.linalg.norm(points, axis=1, keepdims=True)
    best: tuple[float, Array] = -1.0, np.zeros(0)
    for rounds, rate in product((10, 30, 100), (1, 3, 10, 30)):
        weights = velocity = np.zeros((targets.shape[1], points.shape[1]))
        for _ in range(rounds):
            errors = ONE_LABEL.probabilities(points @ weights.T + offsets) - targets
            errors /= np.maximum(np.linalg.norm(errors, axis=1, keepdims=True) * lengths, 0.5)
            sigma = accounting.sigma_of(rho / rounds, spare**0.5)
            gradient = (errors.T @ points + rng.normal(0, sigma, weights.shape)) / len(points)
            velocity = 0.8 * velocity - rate * gradient
            weights = weights + velocity
        right = float(
            np.mean((points @ weights.T + offsets).argmax(axis=1) == targets.argmax(axis=1))
        )
        best = max(best, (right, weights), key=lambda each: each[0])
    hits = [
        (test @ best[1].T + prior).argmax(axis=1) == truth.argmax(axis=1)
        for (*_, test, truth), prior in zip(sites, priors, strict=True)
    ]
    return float(np.concatenate(hits).mean())


def _features(settings: Settings) -> list[tuple[Array, Array, Array, Array]]:
    """For each site: training points of about unit length, their targets, and the same to test."""
    federation, reading = open_federation(settings), reading_of(settings)
    sites = [federation.samples(name) for name in federation.names]
    shapes = agreement.united(
        [
            {m: embedders.describe(c, reading).but(probed=True) for m, c in s.columns.items()}
            for s in sites
        ]
    )
    shapes = {name: shape.but(frame_width=frame.width(shape)) for name, shape in shapes.items()}
    own = [channel_moments(s, dict.fromkeys(s.columns, s.train_rows)) for s in sites]
    common = protocol.Schema(
        classes=sorted({label for site in sites for label in site.classes}),
        multi_label=False,
        modalities=shapes,
        moments={
            m: frame.pool(
                [
                    tables.aligned_moments(each[m], s.columns[m].channels, shape.channels)
                    for each, s in zip(own, sites, strict=True)
                    if m in each
                ]
            )
            for m, shape in shapes.items()
            if shape.channels
        },
    )
    found = [np.hstack([*map(Inputs(s, common, reading, {}).embeddings, shapes)]) for s in sites]
    training = np.concatenate([each[s.train_rows] for each, s in zip(found, sites, strict=True)])
    centre, unit = training.mean(axis=0), training.var(axis=0).sum() ** 0.5
    made = []
    for each, site in zip(found, sites, strict=True):
        points, targets = (
            np.c_[(each - centre) / unit, np.full(len(each), 0.3)],
            site.targets(common.classes),
        )
        train, test = site.train_rows, site.test_rows
        made.append((points[train], targets[train], points[test], targets[test]))
    return made


if __name__ == "__main__":
    folder, table, *chosen = sys.argv[1:]
    headers = {
        "secure": ["sites", "plain, one group", "secure sum", "plain upload", "masked", "times"],
        "noise": ["epsilon", "alone", "secure sum", "noise at every site", "FedAvg", "upload"],
    }
    measure = {"secure": secure, "noise": noise}[table]
    rows = (row for task in chosen or TASKS[table] for row in measure(task, Path(folder)))
    print_table(["task", *headers[table]], rows)
