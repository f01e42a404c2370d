"""The yardstick for regression and survival: the usual tools, on one site's samples.

A number gets ridge regression, extra trees, boosting or the mean of two, whichever has the least
squared error on held-out samples. A time to an event gets Cox's regression with a ridge penalty.
"""

from collections.abc import Callable
from functools import partial
from itertools import combinations

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.samples import Samples
from fedsift.models import layers, ridge, tools
from fedsift.models.alone import TREES
from fedsift.models.pooled_samples import PooledSamples
from fedsift.models.tools import Features, Fitted
from fedsift.models.trees import Trees
from fedsift.schema import frame
from fedsift.values import Reading

FEWEST_FOR_TREES = 20


class AloneOutcome:
    def __init__(self, training: Samples, reading: Reading) -> None:
        pooled = PooledSamples([training], training.classes, False, reading)
        self._features_of, features = pooled.features_of, pooled.features
        truth = pooled.sites[0].truth
        self._mean, self._deviation = 0.0, 1.0
        self._fitted: list[Fitted]
        if reading.task == "survival":
            cox = ridge.cox(np.hstack(features.embeddings), truth)
            self._fitted = [partial(_linear, cox, "embeddings")]
        else:
            self._mean, self._deviation = truth[:, 0].mean(), truth[:, 0].std() or 1.0
            self._fitted = _best_tools(features, (truth[:, 0] - self._mean) / self._deviation)

    def outputs(self, samples: Samples) -> Array:
        """(samples, 1): a prediction, or a risk."""
        batches = []
        for rows in chunks.batches(len(samples), frame.WIDE_TOGETHER):
            features = self._features_of(samples.take(rows, keep_empty=True))
            batches.append(np.mean([fitted(features) for fitted in self._fitted], axis=0))
        return self._mean + self._deviation * np.concatenate(batches)[:, None]


def _best_tools(features: Features, numbers: Array) -> list[Fitted]:
    fitted: list[Fitted] = []
    predictions = []
    for source in ("embeddings", "wide"):
        if blocks := getattr(features, source):
            linear, held_out = ridge.ridge(np.hstack(blocks), numbers)
            fitted.append(partial(_linear, linear, source))
            predictions.append(held_out)

    width = features.cells.shape[1]
    on_cells: list[Callable[[Array, Array], Fitted]] = []
    if width and len(numbers) >= FEWEST_FOR_TREES:
        on_cells.append(_extra_trees)
    if 0 < width <= frame.TABLE_WIDTH and len(numbers) >= tools.BOOSTED_ROWS:
        on_cells.append(_boosting)
    for tool in on_cells:
        held_out = np.zeros(len(numbers))
        for fold in ridge.held_out(len(numbers)):
            held_out[fold] = tool(features.cells[~fold], numbers[~fold])(features.take(fold))
        fitted.append(tool(features.cells, numbers))
        predictions.append(held_out)

    candidates = [[*chosen] for size in (1, 2) for chosen in combinations(range(len(fitted)), size)]
    errors = [np.array(predictions)[chosen].mean(axis=0) - numbers for chosen in candidates]
    return [fitted[index] for index in candidates[np.argmin(np.square(errors).sum(axis=1))]]


def _linear(fit: list[layers.Layer], source: str, features: Features) -> Array:
    return layers.apply(fit, np.hstack(getattr(features, source)))[:, 0]


def _extra_trees(cells: Array, numbers: Array) -> Fitted:
    trees = Trees.extra(np.nan_to_num(cells), numbers[:, None], np.arange(len(numbers)), TREES)
    if trees is None:
        return lambda given: np.zeros(len(given.cells))
    return lambda given: trees.apply(np.nan_to_num(given.cells))[:, 0]


def _boosting(cells: Array, numbers: Array) -> Fitted:
    from sklearn.ensemble import HistGradientBoostingRegressor

    rows = chunks.some(np.arange(len(numbers)), cells.shape[1])
    read = ~np.isnan(cells[rows]).all(axis=0)
    model = HistGradientBoostingRegressor(**tools.boosting_settings(len(rows)))
    model.fit(cells[rows][:, read], numbers[rows])
    return lambda given: model.predict(given.cells[:, read])
