"""Trying to find one planted sample in what a site sends: python -m benchmarks.audit

The attacker knows every other sample, and the planted one, which is as extreme as can be. It runs
the site's real code, with and without that sample, and scores each run by the likelihood ratio of
all its sums. How often it is right gives a lower bound on epsilon (Jagielski et al.,
arXiv:2006.07709), here with Clopper-Pearson intervals that hold together 95 times in 100.
"""

import logging
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
from scipy.stats import beta

from benchmarks.tasks import print_table
from client_app.guarded import Guarded
from client_app.home import deployed_home
from client_app.store import Store
from fedsift import protocol
from fedsift.data.reading.forms import read_site
from fedsift.privacy import accounting, noise
from fedsift.schema import agreement
from strategies import Sift
from strategies.loop.run import describe_of
from strategies.sift.summed.noisy import Noisy

RUNS, DELTA = 300, 1e-5


def write(folder: Path) -> list[Path]:
    """A site without the planted sample, and with it."""
    labels = np.arange(401) % 2
    values = np.random.default_rng(0).normal(size=(401, 1)) + 2 * labels[:, None] + 5
    values[-1] = 40
    for count in (400, 401):
        split = np.full(count, "train")
        np.savez(folder / f"{count}.npz", lab=values[:count], label=labels[:count], split=split)
    return [folder / "400.npz", folder / "401.npz"]


def score(worlds: list[Path], world: int, epsilon: float) -> float:
    """The log-likelihood ratio of one run, for the sample being there."""
    strategy = Sift({"epsilon": epsilon, "classes": "0, 1"})
    describe = describe_of(strategy, strategy.settings, None)
    assert describe.plan and describe.privacy
    both, found = [read_site(path, describe.reading) for path in worlds], 0.0
    store = worlds[0].with_name(secrets.token_hex(8))
    site = Guarded(
        deployed_home({"data": worlds[world], "store": store}), Store(store, describe.run)
    )
    layout = agreement.build([protocol.Description.unpack(site.answer(describe, 0))], describe.plan)
    course = Noisy(layout, describe.plan, describe.reading, describe.privacy, 1)
    terms = {"run": describe.run, "schema_": layout, "plan": describe.plan, "sites": 1, "first": 0}
    while (stage := course.stage) != "scores":
        more = {"totals": course.totals, "stage": len(course.totals), "counted": [], "inbox": []}
        sent = protocol.Summand.unpack(site.answer(protocol.Add.model_validate(terms | more), 0))
        form, sigma = course.format(stage), course.sigma(stage)
        for sign, samples in zip((1, -1), both, strict=True):
            left = form.decode(form.unpack(sent.vector) - form.encode(course.summand(samples)))
            squares = sum(np.sum((each / form.fields[key].step) ** 2) for key, each in left.items())
            found += sign * float(squares) / (2 * sigma**2)
        course.take([protocol.Total(vector=sent.vector, sites=1, threshold=1)])
    return found


def least_epsilon(without: list[float], planted: list[float]) -> float:
    """By the threshold that the first third of the runs favour, judged on the rest."""

    def bound(rows: slice, threshold: float) -> float:
        alarms, hits = (sum(s > threshold for s in each[rows]) for each in (without, planted))
        runs = len(without[rows])
        true = beta.ppf(0.025, hits, runs - hits + 1) if hits else 0
        false = beta.ppf(0.975, alarms + 1, runs - alarms) if alarms < runs else 1
        return float(np.log(max((true - DELTA) / false, 1)))

    first, rest = slice(len(without) // 3), slice(len(without) // 3, None)
    return bound(rest, max([0.0, *sorted(without[first])], key=lambda each: bound(first, each)))


def rows(folder: Path) -> Iterator[list[object]]:
    worlds = write(folder)
    silent = mock.patch.object(noise, "discrete_gaussian", lambda count, _: np.zeros(count, "i8"))
    for epsilon, noised in ((1, True), (3, True), (1, False)):
        with nullcontext() if noised else silent:
            runs = RUNS if noised else RUNS // 3
            without, planted = ([score(worlds, at, epsilon) for _ in range(runs)] for at in (0, 1))
        right = np.mean([*(s <= 0 for s in without), *(s > 0 for s in planted)])
        used = (np.mean(planted) - np.mean(without)) / 2 / accounting.rho_of(epsilon, DELTA)
        least = f"{least_epsilon(without, planted):.2f}"
        yield [
            epsilon,
            "on" if noised else "off",
            2 * runs,
            f"{100 * right:.0f}",
            f"{used:.1f}",
            least,
        ]


if __name__ == "__main__":
    logging.disable(logging.INFO)
    header = [
        "epsilon",
        "noise",
        "runs",
        "attacker right, %",
        "share of rho used",
        "epsilon at least",
    ]
    with tempfile.TemporaryDirectory() as scratch:
        print_table(header, rows(Path(scratch)))
