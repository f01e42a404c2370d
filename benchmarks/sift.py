"""sift against its targets, and what each part adds: python -m benchmarks.sift DATA TABLE

TABLE is `targets`, `costs` or `ablation`. Add `--develop` to tune: it uses other seeds, and on
signals it never sees the test samples.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

import fedsift
from benchmarks import compare
from benchmarks.tasks import SCRATCH, config_of, print_table, run
from fedsift.data.federation import open_federation
from fedsift.report.words import size
from fedsift.settings import Config, Settings
from strategies import Bid, Cohort, Grouping, Plan, Round, Sift
from strategies.sift.head_start import head_starts

DEVELOP = "--develop" in sys.argv
ABLATION_ROUNDS = 12
TARGETS = {
    **{"har": 98.0, "har-few": 92.0, "har-some": 94.0},
    **{"dsa": 99.0, "dsa-few": 98.0, "dsa-turned": 90.0, "demo": 92.0, "busi": 94.5},
}
Result = tuple[dict[str, Any], list[dict[str, Any]], Path]


class OneGroup(Sift):
    def group(self, cohort: Cohort) -> Grouping:
        assert cohort.scale
        labels = np.zeros(len(cohort.sites), int)
        starts = head_starts(cohort.signatures, labels, cohort.scale, cohort.classes)
        return Grouping(labels, "", head_starts=starts)


class NoBorrowing(Sift):
    def group(self, cohort: Cohort) -> Grouping:
        found = super().group(cohort)
        starts = [start.but(support=np.floor(start.support)) for start in found.head_starts]
        return replace(found, head_starts=starts)


class NoHeadStart(Sift):
    """Without the class means there is nothing to replay either."""

    def group(self, cohort: Cohort) -> Grouping:
        return replace(super().group(cohort), head_starts=[])


class NoReplay(Sift):
    def plan(self) -> Plan:
        return super().plan().but(replay=False)


class NoPriorInLoss(Sift):
    def plan(self) -> Plan:
        return super().plan().but(prior_in_loss=False)


class RandomBids(Sift):
    def select(self, round: Round) -> list[Bid]:
        order = round.rng.permutation(len(round.bids))
        return [round.bids[index] for index in order[: len(super().select(round))]]


ABLATIONS: dict[str, Config] = {
    "sift": {},
    "no rounds": {"rounds": 0},
    "one group": {"strategy": "benchmarks.sift:OneGroup"},
    "no borrowing": {"strategy": "benchmarks.sift:NoBorrowing"},
    "no head start": {"strategy": "benchmarks.sift:NoHeadStart"},
    "no replay": {"strategy": "benchmarks.sift:NoReplay"},
    "no prior in the loss": {"strategy": "benchmarks.sift:NoPriorInLoss"},
    "random selection": {"strategy": "benchmarks.sift:RandomBids"},
    "linear fusion": {"fusion": "linear"},
    "no codec": {"codec": "none"},
}


def configs(data: Path, task: str) -> list[Config]:
    seeds = range(100 * DEVELOP, 100 * DEVELOP + (5 if task == "busi" or DEVELOP else 3))
    return [config_of(task, data, seed % 5 if DEVELOP else None) | {"seed": seed} for seed in seeds]


def results(data: Path, task: str, variant: str = "") -> list[Result]:
    """With no variant, the defaults. The ablation's runs are shorter."""
    changes = {"rounds": ABLATION_ROUNDS, **ABLATIONS[variant]} if variant else {}
    label = f"sift{'-develop' * DEVELOP}/{task}/{variant or 'defaults'}"
    return [run(label, config | changes) for config in configs(data, task)]


def mean(runs: list[Result], key: str) -> str:
    return f"{100 * fmean(s[key] for s, *_ in runs if s[key] is not None):.1f}"


def harmed(summary: dict[str, Any]) -> int:
    """Sites that are worse than alone by more than both 2 points and 2 samples."""
    scored = [site for site in summary["sites"].values() if site["accuracy"] is not None]
    losses = [(site["alone_accuracy"] - site["accuracy"], site["n_test"]) for site in scored]
    return sum(loss > 0.02 and round(loss * count) > 2 for loss, count in losses)


def calibration_error(config: Config, out: Path) -> float:
    """Expected calibration error over ten bins of confidence, from the sites' saved models."""
    federation = open_federation(Settings.of(config))
    confidence, right = [], []
    for name in federation.names:
        test = federation.samples(name).take(federation.samples(name).test_rows)
        given = {
            m: [value.path for value in c.values] if c.kind == "image" else np.array(c.values)
            for m, c in test.columns.items()
        }
        if given:
            found = fedsift.load(out / "sites" / name / "model").predict(given)
            confidence += found.probabilities.max(axis=1).tolist()
            right += [(a,) == b for a, b in zip(found.labels, test.labels, strict=True)]
    bins = np.minimum(np.multiply(confidence, 10).astype(int), 9)
    return float(np.abs(np.bincount(bins, np.subtract(confidence, right))).sum() / len(right))


def targets(data: Path) -> Iterator[list[object]]:
    for task, target in TARGETS.items():
        runs = results(data, task)
        errors = map(calibration_error, configs(data, task), [out for *_, out in runs])
        groups = {" ".join(str(len(g)) for g in s["groups"].values()) for s, *_ in runs}
        yield [
            task,
            *(mean(runs, key) for key in ("majority_accuracy", "alone_accuracy")),
            f"{100 * fmean(history[0]['accuracy'] for _, history, _ in runs):.1f}",
            f"**{mean(runs, 'accuracy')}**",
            target,
            mean(runs, "rare_recall"),
            f"{100 * fmean(errors):.1f}",
            f"{max(harmed(summary) for summary, *_ in runs)} of {len(runs[0][0]['sites'])}",
            " or ".join(sorted(groups)),
        ]


def costs(data: Path) -> Iterator[list[object]]:
    """UCI-HAR against MFedMC, and on DSA MFedMC against FedAvg with the same fusion."""
    ours = results(data, "har")
    for way in ("up", "down"):
        most = max(site[f"bytes_{way}"] for s, *_ in ours for site in s["sites"].values())
        yield [f"UCI-HAR: most bytes {way} of any sift site", size(most)]
    theirs = [run("sift/har/mfedmc", c | {"strategy": "mfedmc"}) for c in configs(data, "har")]
    pairs = [(own, other) for (_, own, _), (_, other, _) in zip(ours, theirs, strict=True)]
    for rounds in (10, 20, 30):
        saving = fmean(_saving(own, other[rounds]) for own, other in pairs)
        yield [f"UCI-HAR: mfedmc's bytes in {rounds} rounds over sift's to match", f"{saving:.1f}"]
    share = fmean(_cpu_per_round(own) / _cpu_per_round(other) for own, other in pairs)
    yield ["UCI-HAR: CPU time of a sift round over an mfedmc round", f"{share:.2f}"]

    pair = ["fedavg", "mfedmc,fusion=linear"]
    found = compare.compare(data, "dsa", pair)
    sent = [_encoder_bytes_up(SCRATCH / "compare/dsa" / entry) for entry in pair]
    yield ["DSA: fedavg's encoder uploads over mfedmc's", f"{sent[0] / sent[1]:.1f}"]
    total = [(found.figure(entry, "bytes_up_per_site") or (0, 0))[0] for entry in pair]
    yield ["DSA: the same with everything else counted", f"{total[0] / total[1]:.1f}"]


def _bytes(entry: dict[str, Any]) -> float:
    return entry["bytes_up"] + entry["bytes_down"]


def _saving(history: list[dict[str, Any]], rival: dict[str, Any]) -> float:
    reached = next((entry for entry in history if entry["accuracy"] >= rival["accuracy"]), None)
    return _bytes(rival) / _bytes(reached) if reached else 0


def _cpu_per_round(history: list[dict[str, Any]]) -> float:
    return fmean(entry["cpu_seconds"] for entry in history[1:-1])


def _encoder_bytes_up(folder: Path) -> int:
    rows = [line.split(",") for f in folder.glob("*/ledger.csv") for line in f.read_text().split()]
    return sum(int(row[4]) for row in rows if row[3] == "encoder")


def ablation(data: Path, tasks: list[str]) -> Iterator[list[object]]:
    for variant in ABLATIONS:
        runs = {task: results(data, task, variant) for task in tasks}
        sent = fmean(_bytes(s) / len(s["sites"]) for s, *_ in runs["demo"])
        accuracies = [mean(runs[task], "accuracy") for task in tasks]
        yield [variant, *accuracies, mean(runs["busi"], "rare_recall"), size(sent)]


def main(data: Path, table: str) -> None:
    if table == "targets":
        scores = ["majority", "alone", "round 0", "sift", "target", "rare recall"]
        print_table(["task", *scores, "calibration error", "sites harmed", "groups"], targets(data))
    elif table == "costs":
        print_table(["cost", "measured"], costs(data))
    else:
        tasks = ["demo", "dsa-turned", "busi"]
        print_table(["variant", *tasks, "busi rare recall", "demo bytes"], ablation(data, tasks))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
