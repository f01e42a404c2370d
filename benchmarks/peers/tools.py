"""The peers, as their own documentation uses them. They share no features or code with fedsift."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xgboost
from aeon.transformations.collection.convolution_based import MiniRocket
from flwr.serverapp.strategy.strategy_utils import aggregate_bagging
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeClassifierCV
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fedsift.common.records import Array

BAGGING_ROUNDS = 30
_TREES = {"eta": 0.1, "max_depth": 4, "subsample": 0.8, "colsample_bytree": 0.8, "nthread": 1}


class Rows(NamedTuple):
    arrays: list[Array]
    """One for each modality"""
    labels: Array

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        arrays = zip(*(part.arrays for part in parts), strict=True)
        return cls([*map(np.concatenate, arrays)], np.concatenate([part.labels for part in parts]))

    @property
    def table(self) -> Array:
        return np.hstack(self.arrays)


Peer = Callable[[Rows, Rows, int, int], Array]
"""From training rows, test rows, the number of classes and a seed to the test rows' chances."""


def answers(peer: Peer, training: Rows, test: Rows, classes: int, seed: int) -> Array:
    """Most tools refuse a site with one class, or one with nothing to test on."""
    if len(np.unique(training.labels)) < 2 or not len(test.labels):
        return np.eye(classes)[training.labels[:1].repeat(len(test.labels))]
    return peer(training, test, classes, seed)


def logistic(training: Rows, test: Rows, classes: int, seed: int) -> Array:
    """With its penalty chosen by cross-validation."""

    def fit_of(model: Any, table: Array, labels: Array) -> float:
        chances = _chances(model, table, classes)
        return float(np.log(chances[np.arange(len(labels)), labels]).mean())

    steps = SimpleImputer(add_indicator=True), StandardScaler(), LogisticRegression(max_iter=300)
    grid = {"logisticregression__C": np.logspace(-3, 1, 5)}
    folds = KFold(3, shuffle=True, random_state=seed)
    search = GridSearchCV(make_pipeline(*steps), grid, scoring=fit_of, cv=folds)
    return _chances(search.fit(training.table, training.labels), test.table, classes)


def extra_trees(training: Rows, test: Rows, classes: int, seed: int) -> Array:
    leaf = max(len(training.labels) // 2000, 1)
    trees = ExtraTreesClassifier(200, min_samples_leaf=leaf, random_state=seed)
    model = make_pipeline(SimpleImputer(), trees).fit(training.table, training.labels)
    return _chances(model, test.table, classes)


def boosting(training: Rows, test: Rows, classes: int, seed: int) -> Array:
    """scikit-learn's. It stops early where every class has rows enough to hold some out."""
    counts = np.bincount(training.labels)
    stops = bool(counts[counts > 0].min() >= 10)
    model = HistGradientBoostingClassifier(
        learning_rate=0.05,
        max_iter=1000 if stops else 100,
        max_depth=5,
        early_stopping=stops,
        random_state=seed,
    )
    known = np.isfinite(training.table).sum(axis=0) >= 10  # it fails on an empty column
    model.fit(training.table[:, known], training.labels)
    return _chances(model, test.table[:, known], classes)


def xgboost_pooled(training: Rows, test: Rows, classes: int, seed: int) -> Array:
    """With the depth and the number of trees that a fifth of the training rows favour."""
    held_out = np.random.default_rng(seed).random(len(training.labels)) < 0.2
    fitted, checked = (
        xgboost.DMatrix(training.table[rows], training.labels[rows])
        for rows in (~held_out, held_out)
    )
    tried = []
    for depth in (2, 4, 6):
        options = _options(classes, seed) | {"max_depth": depth}
        model = xgboost.train(
            options,
            fitted,
            2000,
            evals=[(checked, "")],
            early_stopping_rounds=30,
            verbose_eval=False,
        )
        tried.append((model.best_score, model.best_iteration + 1, depth))
    _, trees, depth = min(tried)
    everything = xgboost.DMatrix(training.table, training.labels)
    model = xgboost.train(_options(classes, seed) | {"max_depth": depth}, everything, trees)
    return model.predict(xgboost.DMatrix(test.table))


def xgboost_bagging(sites: Sequence[Rows], test: Rows, seed: int) -> Iterator[Array]:
    """Flower's, for two classes: every site adds a tree a round. Yields each round's chances."""
    base = float(Rows.joined(sites).labels.mean())
    options = _TREES | {"objective": "binary:logistic", "base_score": base, "seed": seed}
    options["eta"] = 1 / len(sites)  # the sites' trees add up, and all fit the same residuals
    matrices = [xgboost.DMatrix(site.table, site.labels) for site in sites]
    shared = b""
    for _ in range(BAGGING_ROUNDS):
        start = xgboost.Booster(options, model_file=bytearray(shared)) if shared else None
        for matrix in matrices:
            grown = xgboost.train(options, matrix, 1, xgb_model=start)
            latest = grown[grown.num_boosted_rounds() - 1 :]
            shared = aggregate_bagging(shared, bytes(latest.save_raw("json")))
        model = xgboost.Booster(options, model_file=bytearray(shared))
        chances = model.predict(xgboost.DMatrix(test.table))
        yield np.c_[1 - chances, chances]


def minirocket(training: Rows, test: Rows, classes: int, seed: int) -> Array:
    """aeon's transform of each modality, and a ridge classifier. It gives no probabilities."""
    features: list[list[Array]] = [[], []]
    for signals in zip(training.arrays, test.arrays, strict=True):
        transform = MiniRocket(random_state=seed).fit(signals[0].transpose(0, 2, 1))
        for part, values in zip(features, signals, strict=True):
            part.append(transform.transform(values.transpose(0, 2, 1)))
    model = make_pipeline(
        StandardScaler(with_mean=False), RidgeClassifierCV(np.logspace(-3, 3, 10))
    )
    model.fit(np.hstack(features[0]), training.labels)
    return np.eye(classes)[model.predict(np.hstack(features[1]))]


def _options(classes: int, seed: int) -> dict[str, Any]:
    return _TREES | {"objective": "multi:softprob", "num_class": classes, "seed": seed}


def _chances(model: Any, table: Array, classes: int) -> Array:
    """A thousandth is spread over all classes, so that one unseen class does not decide a loss."""
    chances = np.zeros((len(table), classes))
    chances[:, model.classes_] = model.predict_proba(table)
    return 0.999 * chances + 0.001 / classes
