"""sift on every task, and what each part adds: python -m benchmarks.sift DATA TABLE [TASK...]

TABLE is one of `TABLES`. Add `--develop` to tune: it uses other seeds, and on `har`, `dsa` and the
demo it never sees the test samples.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.tasks import SCRATCH, config_of, print_table, run
from fedsift.api.runs import pooled_accuracy
from fedsift.common.seeds import generator
from fedsift.common.words import size
from fedsift.config.settings import Config, Settings
from fedsift.data.columns import Column
from fedsift.data.federation import open_federation
from fedsift.data.reading.arrays import write_npz
from fedsift.data.samples import Samples
from fedsift.models.inputs import Inputs
from fedsift.values import Terms
from strategies import Cohort, Grouping, Sift
from strategies.method import Method
from strategies.sift.methods import SiteSums

DEVELOP = "--develop" in sys.argv
Summary = dict[str, Any]
Rows = Iterator[list[object]]


class OneGroup(Sift):
    def group(self, cohort: Cohort) -> Grouping:
        return Grouping(np.zeros(len(cohort.sites), int), "")


class RandomOrder(SiteSums):
    def ranked(self, inputs: Inputs, modalities: list[str]) -> list[str]:
        rng = generator(inputs.reading.seed, inputs.samples.fingerprints[0])
        return [modalities[index] for index in rng.permutation(len(modalities))]


class RandomChoice(Sift):
    def method_for(self, terms: Terms) -> type[Method]:
        return RandomOrder


def configs(data: Path, task: str) -> list[Config]:
    count = 5 if task in ("busi", "heart", "har-some") else 3
    seeds = range(100, 100 + count) if DEVELOP else range(count)
    return [config_of(task, data, seed % 5 if DEVELOP else None) | {"seed": seed} for seed in seeds]


def results(data: Path, task: str, changes: Config | None = None, seeds: int = 5) -> list[Summary]:
    chosen = configs(data, task)[:seeds]
    return [run(f"sift/{task}", config | (changes or {}))[0] for config in chosen]


def mean(runs: list[Summary], key: str = "accuracy") -> str:
    return f"{100 * fmean(s[key] for s in runs if s[key] is not None):.1f}"


def accuracy_at(runs: list[Summary], chosen: Callable[[str, Summary], bool]) -> str:
    """Over the test samples of the chosen sites, in all runs together."""
    sites = [
        s for run in runs for name, s in run["sites"].items() if s["n_test"] and chosen(name, s)
    ]
    return f"{100 * fmean([s['accuracy'] for s in sites], [s['n_test'] for s in sites]):.1f}"


def harmed(runs: list[Summary]) -> str:
    """Over all seeds, the sites that are worse than alone by more than 2 points and 2 samples."""
    sites = [site for summary in runs for site in summary["sites"].values()]
    scored = [site for site in sites if site["alone_accuracy"] is not None]
    losses = [(site["alone_accuracy"] - site["accuracy"], site["n_test"]) for site in scored]
    return (
        f"{sum(loss > 0.02 and round(loss * count) > 2 for loss, count in losses)} of {len(scored)}"
    )


def most(runs: list[Summary], way: str) -> str:
    return size(max(site[f"bytes_{way}"] for summary in runs for site in summary["sites"].values()))


def labelled(data: Path, tasks: list[str]) -> Rows:
    yield [
        "task",
        "majority",
        "alone",
        "pooled",
        "sift",
        "worst seed",
        "macro-F1",
        "rare recall",
        "sites harmed",
        "rounds",
    ]
    for task in tasks:
        runs, every = results(data, task), configs(data, task)
        pooled = [pooled_accuracy(Settings.of(config)) or 0 for config in every]
        yield [
            task,
            *(mean(runs, key) for key in ("majority_accuracy", "alone_accuracy")),
            f"{100 * fmean(pooled):.1f}",
            f"**{mean(runs)}**",
            f"{100 * min(summary['accuracy'] for summary in runs):.1f}",
            *(mean(runs, key) for key in ("macro_f1", "rare_recall")),
            harmed(runs),
            f"{fmean(summary['rounds'] for summary in runs):.0f}",
        ]


def few(data: Path, tasks: list[str]) -> Rows:
    yield [
        "task",
        "alone",
        "sift, labelled samples only",
        "sift, with the unlabelled ones",
        "sites harmed",
    ]
    for task in tasks:
        without, runs = (
            results(data, f"{task}-few", {"keep-unlabelled": k}, seeds=1) for k in (False, True)
        )
        yield [task, mean(runs, "alone_accuracy"), mean(without), f"**{mean(runs)}**", harmed(runs)]


def unlabelled(data: Path, tasks: list[str]) -> Rows:
    """Each of three seeds takes the labels from another third of the sites."""
    yield ["task", "at the sites without labels", "at the others"]
    for task in tasks:
        runs = []
        for turn, config in enumerate(configs(data, task)[:3]):
            names = ",".join(open_federation(Settings.of(config)).names[turn::3])
            # In the few test rows that keep their labels, a column may tell those by chance.
            changes: Config = {"unlabelled-sites": names, "accept": "*"}
            runs.append(run(f"sift/{task}", config | changes)[0])
        without = accuracy_at(runs, lambda _, site: not site["n_train"])
        yield [task, f"**{without}**", accuracy_at(runs, lambda _, site: site["n_train"] > 0)]


def spoiled(data: Path, tasks: list[str]) -> Rows:
    """The first site's values times 1,000, or with -9999 in place of one in a hundred."""
    rng = np.random.default_rng(0)
    faults: dict[str, Callable[[Any], Any]] = {
        "clean": lambda values: values,
        "times 1,000": lambda values: 1000 * values,
        "sentinels": lambda values: np.where(rng.random(values.shape) < 0.01, -9999, values),
    }
    yield ["task", *(f"{fault}: others / that site" for fault in faults)]
    for task in tasks:
        row: list[object] = [task]
        for fault, spoil in faults.items():
            runs = []
            for config in configs(data, task)[: 3 if task == "heart" else 1]:
                federation = open_federation(Settings.of(config))
                first, folder = federation.names[0], SCRATCH / "spoiled" / f"{task} {fault}"
                folder.mkdir(parents=True, exist_ok=True)
                for name in federation.names:
                    site = federation.samples(name)
                    columns = {m: Column.of_array(spoil(c.values)) for m, c in site.columns.items()}
                    write_npz(
                        folder / f"{name}.npz",
                        replace(site, columns=columns) if name == first else site,
                    )
                runs.append(run(f"sift/{task}", config | {"data": str(folder)})[0])
            others = accuracy_at(runs, lambda name, _: name != first)  # noqa: B023
            that_site = accuracy_at(runs, lambda name, _: name == first)  # noqa: B023
            row.append(f"{others} / {that_site}")
        yield row


def mislabelled(data: Path, tasks: list[str]) -> Rows:
    """Every fourth site has wrong labels, and those after them have none."""
    yield [
        "task",
        "labels",
        "named",
        "wrongly named",
        "at the sites without labels",
        "at the others",
    ]
    for task, fault in product(tasks, ("right", "shuffled", "two swapped")):
        runs, named, wrongly, spoilt = [], 0, 0, 0
        for turn, config in enumerate(configs(data, task)[:3]):
            federation = open_federation(Settings.of(config))
            wrong, hidden = federation.names[turn::4], federation.names[turn + 1 :: 4]
            folder = SCRATCH / "spoiled" / f"{task} {fault} {turn}"
            folder.mkdir(parents=True, exist_ok=True)
            for name in federation.names:
                site = federation.samples(name)
                write_npz(
                    folder / f"{name}.npz", _mislabelled(site, fault) if name in wrong else site
                )
            changes: Config = {"data": str(folder), "unlabelled-sites": ",".join(hidden)}
            summary = run(f"sift/{task}", config | changes)[0]
            doubted = {
                note["site"] for note in summary["notes"] if "Check its labels" in note["note"]
            }
            at_fault = set() if fault == "right" else set(wrong)
            named, spoilt = named + len(doubted & at_fault), spoilt + len(at_fault)
            wrongly += len(doubted - at_fault)
            runs.append(
                summary | {"sites": {n: s for n, s in summary["sites"].items() if n not in wrong}}
            )
        without = accuracy_at(runs, lambda _, site: not site["n_train"])
        others = accuracy_at(runs, lambda _, site: site["n_train"] > 0)
        yield [task, fault, f"{named} of {spoilt}", wrongly, without, others]


def _mislabelled(site: Samples, fault: str) -> Samples:
    labels, rows = list(site.labels), site.train_rows
    commonest = [label for label, _ in Counter(labels[row] for row in rows).most_common(2)]
    if fault == "shuffled":
        for row, other in zip(rows, np.random.default_rng(0).permutation(rows), strict=True):
            labels[row] = site.labels[other]
    elif fault == "two swapped":
        swap = dict(zip(commonest, commonest[::-1], strict=True))
        labels = [swap.get(label, label) for label in labels]
    return replace(site, labels=labels)


def rare(data: Path, tasks: list[str]) -> Rows:
    """Each site keeps only 2 to 5 training samples of a third of its classes."""
    yield ["task", "alone", "sift", "macro-F1"]
    for task in tasks:
        runs = []
        for config in configs(data, task):
            federation = open_federation(Settings.of(config))
            folder = SCRATCH / "spoiled" / f"{task} rare {config['seed']}"
            folder.mkdir(parents=True, exist_ok=True)
            for name in federation.names:
                site, rng = federation.samples(name), generator(int(config["seed"]), name)
                dropped = []
                for label in rng.permutation(site.classes)[: len(site.classes) // 3]:
                    rows = [row for row in site.train_rows if site.labels[row] == (label,)]
                    dropped += rows[rng.integers(2, 6) :]
                write_npz(
                    folder / f"{name}.npz", site.take(np.delete(np.arange(len(site)), dropped))
                )
            runs.append(run(f"sift/{task}", config | {"data": str(folder)})[0])
        yield [task, mean(runs, "alone_accuracy"), mean(runs), mean(runs, "macro_f1")]


def parts(data: Path, tasks: list[str]) -> Rows:
    yield ["task", "sift", "one group", "no rounds", "30 rounds", "groups per modality"]
    variants: list[Config] = [
        {"strategy": "benchmarks.sift:OneGroup"},
        {"rounds": 0},
        {"rounds": 30},
    ]
    for task in tasks:
        runs = results(data, task, seeds=1)
        groups = {" ".join(str(len(groups)) for groups in run["groups"].values()) for run in runs}
        others = (mean(results(data, task, changes, seeds=1)) for changes in variants)
        yield [task, mean(runs), *others, " or ".join(sorted(groups))]


def bids(data: Path, tasks: list[str]) -> Rows:
    yield ["task", "budget-up", "by Shapley impact", "at random", "no budget"]
    for task in tasks:
        for budget in ("55kB", "80kB"):
            tight: Config = {"budget-up": budget}
            chance = results(data, task, tight | {"strategy": "benchmarks.sift:RandomChoice"})
            yield [
                task,
                budget,
                mean(results(data, task, tight, seeds=1)),
                mean(chance),
                mean(results(data, task, seeds=1)),
            ]


def costs(data: Path, tasks: list[str]) -> Rows:
    """Against FedAvg on a head in 4 bits, stopped at the round that its test samples favour."""
    yield ["task", "sift", "up", "down", "fedavg at its best round", "round", "up", "down"]
    cheap: Config = {"strategy": "fedavg", "encoder": "head", "codec": "int4", "rounds": 20}
    for task in tasks:
        ours = results(data, task, seeds=1)
        histories = [run(f"sift/{task}", config | cheap)[1] for config in configs(data, task)[:1]]
        best = [max(history, key=lambda entry: entry["accuracy"]) for history in histories]
        sent = (
            fmean(e[f"bytes_{way}"] for e in best) / len(ours[0]["sites"]) for way in ("up", "down")
        )
        rounds = f"{fmean(entry['round'] for entry in best):.0f}"
        yield [
            task,
            mean(ours),
            most(ours, "up"),
            most(ours, "down"),
            mean(best),
            rounds,
            *map(size, sent),
        ]


TABLES = {
    "natural": (labelled, "heart wisdm gas myo har dsa meld ptb-xl pacs"),
    "arranged": (labelled, "demo har-some dsa-turned busi"),
    "few": (few, "har dsa myo wisdm gas pacs"),
    "unlabelled": (unlabelled, "har dsa myo wisdm gas pacs heart"),
    "spoiled": (spoiled, "heart gas myo"),
    "mislabelled": (mislabelled, "wisdm"),
    "rare": (rare, "har dsa"),
    "parts": (parts, "demo dsa-turned pacs"),
    "bids": (bids, "dsa-few dsa-turned"),
    "costs": (costs, "har pacs"),
}

if __name__ == "__main__":
    folder, name, *chosen = (word for word in sys.argv[1:] if word != "--develop")
    table, usual = TABLES[name]
    rows = table(Path(folder), chosen or usual.split())
    print_table([*map(str, next(rows))], rows)
