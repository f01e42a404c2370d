"""What privacy costs: python -m benchmarks.privacy DATA guards|secure|noise [TASK ...]"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.tasks import config_of, print_table, run
from fedsift.common.records import Array
from fedsift.common.words import size
from fedsift.config.settings import Config, Settings
from fedsift.data.federation import open_federation, reading_of
from fedsift.data.samples import Samples
from fedsift.maths.labelling import ONE_LABEL
from fedsift.models import embedders
from fedsift.models.inputs import Inputs
from fedsift.privacy import accounting
from fedsift.schema import agreement, frame, tables
from fedsift.values import Reading, Schema
from strategies import Cohort, Grouping, Sift
from strategies.maths.grouping import one_group
from strategies.site.summaries import channel_moments

TASKS = {
    "guards": ("heart", "gusto-small", "wisdm", "gas", "wisdm-few", "gas-few"),
    "secure": ("har", "har-some", "heart", "myo"),
    "noise": ("har-some", "heart", "busi", "myo"),
}
EPSILONS, SEEDS = (8, 1), range(3)
Rows = Iterator[list[object]]


class OneGroup(Sift):
    def group(self, cohort: Cohort) -> Grouping:
        return one_group(len(cohort.sites), "As under a secure sum.")


def mean(summaries: list[dict[str, Any]], key: str = "accuracy") -> str:
    return f"{100 * fmean(summary[key] for summary in summaries):.1f}"


def guards(task: str, data: Path) -> Rows:
    seeds = range(5 if task == "heart" else 1)
    ways: list[Config] = [{}, {"min-class-size": 1}, {"secure-sum": True}]
    configs = [[config_of(task, data) | way | {"seed": seed} for seed in seeds] for way in ways]
    yield [task, *(mean([run(f"privacy/{task}", each)[0] for each in way]) for way in configs)]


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
        fmean(summary["bytes_up"] / len(summary["sites"]) for summary in runs)
        for runs in (plain, masked)
    ]
    sites = len(plain[0]["sites"])
    yield [task, sites, mean(plain), mean(masked), *map(size, sent), f"{sent[1] / sent[0]:.1f}"]


def noise(task: str, data: Path) -> Rows:
    seeds = SEEDS if task in ("heart", "busi") else SEEDS[:1]  # those have few test samples
    for epsilon in EPSILONS:
        configs = [config_of(task, data) | {"epsilon": epsilon, "seed": seed} for seed in seeds]
        shared, separate = (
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
            mean(separate),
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
        best = max(best, (right, weights), key=lambda candidate: candidate[0])
    hits = [
        (test @ best[1].T + prior).argmax(axis=1) == truth.argmax(axis=1)
        for (*_, test, truth), prior in zip(sites, priors, strict=True)
    ]
    return float(np.concatenate(hits).mean())


def _features(settings: Settings) -> list[tuple[Array, Array, Array, Array]]:
    """For each site: training points of about unit length, their targets, and the same to test."""
    federation, reading = open_federation(settings), reading_of(settings)
    sites = [federation.samples(name) for name in federation.names]
    schema = _pooled_schema(sites, reading)
    embeddings = []
    for site in sites:
        inputs = Inputs(site, schema, reading)
        embeddings.append(np.hstack([inputs.embeddings(name) for name in schema.modalities]))
    pairs = list(zip(sites, embeddings, strict=True))
    training = np.concatenate([values[site.train_rows] for site, values in pairs])
    centre, unit = training.mean(axis=0), training.var(axis=0).sum() ** 0.5

    features = []
    for site, values in pairs:
        points = np.c_[(values - centre) / unit, np.full(len(values), 0.3)]
        targets = site.targets(schema.classes)
        train, test = site.train_rows, site.test_rows
        features.append((points[train], targets[train], points[test], targets[test]))
    return features


def _pooled_schema(sites: list[Samples], reading: Reading) -> Schema:
    """The narrow frame, with the exact scales of all training samples."""
    described = [
        {name: embedders.describe(column, reading) for name, column in site.columns.items()}
        for site in sites
    ]
    shapes = agreement.united(described)
    parts = defaultdict(list)
    for site in sites:
        for name, moments in channel_moments(site.take(site.train_rows)).items():
            channels = site.columns[name].channels
            parts[name].append(tables.aligned_moments(moments, channels, shapes[name].channels))
    return Schema(
        classes=sorted({label for site in sites for label in site.classes}),
        multi_label=False,
        modalities={name: frame.framed(shape.but(probed=True)) for name, shape in shapes.items()},
        moments={name: frame.pool(moments) for name, moments in parts.items()},
    )


if __name__ == "__main__":
    folder, table, *chosen = sys.argv[1:]
    headers = {
        "guards": ["default", "`min-class-size=1`", "`secure-sum`"],
        "secure": ["sites", "plain, one group", "secure sum", "plain upload", "masked", "times"],
        "noise": ["epsilon", "alone", "secure sum", "noise at every site", "FedAvg", "upload"],
    }
    measure = {"guards": guards, "secure": secure, "noise": noise}[table]
    rows = (row for task in chosen or TASKS[table] for row in measure(task, Path(folder)))
    print_table(["task", *headers[table]], rows)
