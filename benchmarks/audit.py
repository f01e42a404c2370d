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
from client_app.home import deployed_home
from client_app.site import Site
from fedsift import protocol
from fedsift.privacy import accounting, noise
from fedsift.schema import agreement
from fedsift.values import Total
from strategies import Sift
from strategies.aggregation import aggregator_for
from strategies.method import method_of
from strategies.statistic import Phase

RUN = "0" * 16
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
    terms = Sift({"epsilon": epsilon, "classes": "0, 1"}).run_terms()
    stores = [path.with_name(secrets.token_hex(8)) for path in worlds]
    homes = [deployed_home({"data": p, "store": s}) for p, s in zip(worlds, stores, strict=True)]
    sites = [Site.agreeing_to(terms, home, RUN) for home in homes]
    description = sites[world].answer(protocol.Describe(run=RUN, terms=terms), 0)
    profile = protocol.Description.unpack(description).profile
    assert profile is not None
    layout = agreement.build([profile], framed=True)
    aggregator = aggregator_for(terms.privacy)
    totals = method_of(terms).totals(layout, 1, aggregator.noise)

    ratio = 0.0
    while totals.next and totals.next.phase == Phase.BEFORE_MODEL:
        taken = list(totals.taken.values())
        request = protocol.Compute(run=RUN, schema_=layout, totals=taken, stage=len(taken))
        sent = protocol.Summand.unpack(sites[world].answer(request, 0))
        query, total = totals.query(), Total(vector=sent.vector, sites=1, threshold=1)
        form, sigma = query.format, aggregator.noise(query, total)
        for sign, site in zip((1, -1), sites, strict=True):
            exact = form.encode(site.summands.arrays(totals))
            left = form.decode(form.unpack(sent.vector) - exact)
            squares = sum(np.sum((left[key] / form.fields[key].step) ** 2) for key in left)
            ratio += sign * float(squares) / (2 * sigma**2)
        totals.take(total)
    return ratio


def least_epsilon(without: list[float], planted: list[float]) -> float:
    """By the threshold that the first third of the runs favour, judged on the rest."""

    def bound(rows: slice, threshold: float) -> float:
        alarms, hits = (sum(s > threshold for s in scores[rows]) for scores in (without, planted))
        runs = len(without[rows])
        true = beta.ppf(0.025, hits, runs - hits + 1) if hits else 0
        false = beta.ppf(0.975, alarms + 1, runs - alarms) if alarms < runs else 1
        return float(np.log(max((true - DELTA) / false, 1)))

    first, rest = slice(len(without) // 3), slice(len(without) // 3, None)
    return bound(rest, max([0.0, *sorted(without[first])], key=lambda cut: bound(first, cut)))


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
