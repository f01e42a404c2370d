"""python -m benchmarks.peers DATA tables|risks|signals|speed [TASK...]

It needs the `peers` extra. Every figure is a mean of three seeds, over all sites' test samples.
"""

import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
from aeon.transformations.collection.convolution_based import MiniRocket
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

import fedsift
from benchmarks.peers import tools
from benchmarks.peers.tools import Peer, Rows
from benchmarks.tasks import SERIES, config_of, print_table, run
from fedsift.common.records import Array
from fedsift.common.words import size
from fedsift.config.settings import Config, Settings
from fedsift.data.federation import forget, open_federation
from fedsift.data.samples import Samples
from fedsift.models.bank import bank_for
from fedsift.models.wide_bank import wide_bank_for
from fedsift.schema import agreement, frame
from fedsift.storage.models import open_model

SEEDS = range(3)
Table = Iterator[list[object]]


class Task:
    """One seed's sites as the peers read them, and sift's answers on their test samples."""

    def __init__(self, name: str, data: Path, seed: int) -> None:
        self.name, self.seed = name, seed
        self.config = config_of(name, data) | {"seed": seed}
        self.sites, _ = open_federation(Settings.of(self.config)).check()
        self.classes = sorted({label for site in self.sites.values() for label in site.classes})
        self.shapes = agreement.united([site.shapes() for site in self.sites.values()])
        self.training = [self._rows(site, site.train_rows) for site in self.sites.values()]
        self.tests = [self._rows(site, site.test_rows) for site in self.sites.values()]
        self.test = Rows.joined(self.tests)

    def _rows(self, site: Samples, rows: Array) -> Rows:
        arrays = [
            site.columns[name].aligned(shape).values[rows] for name, shape in self.shapes.items()
        ]
        return Rows(arrays, site.targets(self.classes)[rows].argmax(axis=1))

    def alone(self, peer: Peer) -> Array:
        pairs = zip(self.training, self.tests, strict=True)
        return np.concatenate(
            [tools.answers(peer, *pair, len(self.classes), self.seed) for pair in pairs]
        )

    def pooled(self, peer: Peer) -> Array:
        return peer(Rows.joined(self.training), self.test, len(self.classes), self.seed)

    def bagging(self) -> Array:
        """At the round that the test samples favour, which flatters it."""
        rounds = tools.xgboost_bagging(self.training, self.test, self.seed)
        return min(rounds, key=partial(log_loss, self.test.labels))

    def sift(self, shared: bool = False, changes: Config | None = None) -> Array:
        out = run(f"peers/{self.name}", self.config | (changes or {}))[2]
        answers = []
        for name, site in self.sites.items():
            model = open_model(out / "model" if shared else out / "sites" / name / "model")
            answers.append(model.answers(model.inputs(site), site.test_rows))
        return np.concatenate(answers)

    def accuracy(self, chances: Array) -> float:
        return 100 * float(np.mean(chances.argmax(axis=1) == self.test.labels))

    def auc(self, chances: Array) -> float:
        labels = self.test.labels
        return fmean(
            roc_auc_score(labels == label, chances[:, label]) for label in np.unique(labels)
        )

    def loss(self, chances: Array) -> float:
        return float(-np.log(chances[np.arange(len(chances)), self.test.labels].clip(1e-7)).mean())


Learner = Callable[[Task], Array]


def tables(data: Path, names: list[str]) -> Table:
    peers = {"logistic regression": tools.logistic, "extra trees": tools.extra_trees}
    peers["boosting"] = tools.boosting
    learners: dict[str, Learner] = {}
    for where in (Task.alone, Task.pooled):
        for title, peer in peers.items():
            learners[f"{title}, {where.__name__}"] = partial(where, peer=peer)
    learners["XGBoost, pooled"] = partial(Task.pooled, peer=tools.xgboost_pooled)
    learners["XGBoost, Flower's bagging"] = Task.bagging
    learners |= {"`sift`": Task.sift, "`sift`'s shared model": partial(Task.sift, shared=True)}

    def cell(seeds: list[Task], learner: Learner) -> str:
        classes = len(seeds[0].classes)
        if learner is Task.bagging and classes > 2:
            return ""
        answers = [(task, learner(task)) for task in seeds]
        first = f"{fmean(task.accuracy(chances) for task, chances in answers):.1f}"
        if classes == 2:
            first = f"{fmean(task.auc(chances) for task, chances in answers):.4f}"
        return f"{first} / {fmean(task.loss(chances) for task, chances in answers):.4f}"

    yield ["", *names]
    tasks = [[Task(name, data, seed) for seed in SEEDS] for name in names]
    for title, learner in learners.items():
        yield [title, *(cell(seeds, learner) for seeds in tasks)]


def risks(data: Path, names: list[str]) -> Table:
    yield ["task", "models", "observed / expected", "over 75", "calibration slope"]
    learners: dict[str, Learner] = {
        "sites'": Task.sift,
        "shared": partial(Task.sift, shared=True),
        "logistic regression, pooled": partial(Task.pooled, peer=tools.logistic),
    }
    for name in names:
        tasks = [Task(name, data, seed) for seed in SEEDS]
        for title, learner in learners.items():
            figures = []
            for task in tasks:
                risk, died = learner(task)[:, 1].astype("f8"), task.test.labels
                old = task.test.table[:, task.shapes["table"].channels.index("age")] > 75
                slope = LogisticRegression(C=np.inf).fit(logit(risk)[:, None], died).coef_[0, 0]
                figures.append([died.sum() / risk.sum(), died[old].sum() / risk[old].sum(), slope])
            yield [name, title, *(f"{figure:.2f}" for figure in np.mean(figures, axis=0))]


def signals(data: Path, names: list[str]) -> Table:
    learners: dict[str, Learner] = {
        "MiniRocket, alone": partial(Task.alone, peer=tools.minirocket),
        "MiniRocket, pooled": partial(Task.pooled, peer=tools.minirocket),
        "`sift`": Task.sift,
        "with `min-class-size=1`": partial(Task.sift, changes={"min-class-size": 1}),
        "shared model": partial(Task.sift, shared=True),
    }
    yield ["task", *learners, "its log loss"]
    of_series = []
    for name in names:
        by_seed = []
        for task in (Task(name, data, seed) for seed in SEEDS):
            answers = [learner(task) for learner in learners.values()]
            by_seed.append([*map(task.accuracy, answers), task.loss(answers[-1])])
        *accuracies, loss = np.mean(by_seed, axis=0)
        yield [name, *(f"{accuracy:.1f}" for accuracy in accuracies), f"{loss:.2f}"]
        if name in SERIES:
            of_series.append(accuracies)
            if len(of_series) == len(SERIES):
                yield ["their mean", *(f"{mean:.1f}" for mean in np.mean(of_series, axis=0)), ""]


def speed(data: Path, names: list[str]) -> Table:
    """CPU time of both banks against MiniRocket's transform, or of a run against XGBoost."""
    yield ["task", "fedsift", "peer", "ratio", "most up", "most down"]
    for name in names:
        task = Task(name, data, 0)
        values = task.test.arrays[0][:500]
        if values.ndim == 3:
            _, length, channels = values.shape
            wide = wide_bank_for(channels, length, frame.WIDE_WIDTHS[0])
            transform = MiniRocket(random_state=0).fit(values.transpose(0, 2, 1))
            works = [partial(bank.embed, list(values)) for bank in (bank_for(channels), wide)]
            ours = sum(min(_seconds(work) for _ in range(3)) for work in works)
            theirs = min(
                _seconds(partial(transform.transform, values.swapaxes(1, 2))) for _ in range(3)
            )
            times = [f"{1000 * seconds / len(values):.2f} ms" for seconds in (ours, theirs)]
            yield [name, *times, f"{ours / theirs:.2f}", "", ""]
            continue
        with tempfile.TemporaryDirectory() as out:
            forget()
            ours = _seconds(partial(fedsift.run, data=str(task.config["data"]), out=f"{out}/run"))
        theirs = _seconds(partial(task.pooled, tools.xgboost_pooled))
        sites = run(f"peers/{name}", task.config)[0]["sites"].values()
        most = (size(max(site[f"bytes_{way}"] for site in sites)) for way in ("up", "down"))
        yield [name, f"{ours:.1f} s", f"{theirs:.1f} s", f"{ours / theirs:.1f}", *most]


def _seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


TABLES = {
    "tables": (tables, ["gusto", "gusto-small", "heart", "beijing", "wisdm"]),
    "risks": (risks, ["gusto", "gusto-small"]),
    "signals": (signals, [*SERIES, "utd", "cwru"]),
    "speed": (speed, ["RacketSports", "har", "OSULeaf", "ACSF1", "gusto"]),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the peers warn of every small class
    folder, chosen, *given = sys.argv[1:]
    table, usual = TABLES[chosen]
    rows = table(Path(folder), given or usual)
    print_table([*map(str, next(rows))], rows)
