"""Counting right answers. No other code is given a test sample, and nothing here steers a run."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.samples import Samples
from fedsift.data.splits import units_of
from fedsift.maths import intervals, metrics
from fedsift.models.alone import Alone
from fedsift.models.inputs import Inputs
from fedsift.models.model import Model
from fedsift.protocol import FinalScores

T = TypeVar("T")


class Scorer:
    def __init__(self, samples: Samples, like: Inputs) -> None:
        """`samples` are all of the site's, unscreened. `like` says how the run reads them."""
        self._all, self._schema = samples, like.schema
        self._test = samples.take(samples.test_rows, keep_empty=True)
        columns = {name: self._test.columns[name] for name in like.samples.columns}
        self._inputs = like.of(replace(self._test, columns=columns))
        self._targets = self._test.targets(like.schema.classes)

    def correct(self, model: Model) -> int:
        return int(self._hits(self._answers(model, final=False)[0]).sum())

    def shared_hits(self, count: Callable[[Samples], T], withheld: set[str]) -> T:
        """What `count` makes of the test samples, without the modalities that are withheld."""
        columns = {name: c for name, c in self._test.columns.items() if name not in withheld}
        return count(replace(self._test, columns=columns))

    def final_scores(self, model: Model) -> FinalScores:
        """At a site with no labels to train on, the two baselines get nothing right."""
        targets, schema = self._targets, self._schema
        decisions, histograms = self._answers(model, final=True)
        right, training = self._hits(decisions), self._all.take(self._all.train_rows)
        usual = alone = np.zeros(len(targets), bool)
        if len(training) and len(targets):
            usual = self._hits(metrics.majority(training.targets(schema.classes)))
            uniform = model.plan.prior == "uniform"
            yardstick = Alone(
                [training], schema.classes, schema.multi_label, model.reading, uniform
            )
            alone = self._hits(yardstick.decisions(self._test))
        units = units_of(self._test.groups or [""] * len(right))
        effects = (
            intervals.design_effect(each, units) for each in (1.0 * right, 1.0 * right - alone)
        )
        return FinalScores(
            gained=int((right & ~alone).sum()),
            design_effect=round(max(effects), 2),
            correct=int(right.sum()),
            alone_correct=int(alone.sum()),
            majority_correct=int(usual.sum()),
            rare=int((~usual).sum()),
            rare_correct=int(right[~usual].sum()),
            confusion=schema.labelling.confusion(targets, decisions),
            histograms=histograms,
        )

    def _answers(self, model: Model, final: bool) -> tuple[Array, Array]:
        """The decisions, and the histograms of the probabilities."""
        targets = self._targets
        decisions, histograms = np.zeros_like(targets), metrics.histograms(targets[:0], targets[:0])
        for rows in chunks.batches(*targets.shape) if len(targets) else ():
            probabilities = (model.answers if final else model.probabilities)(self._inputs, rows)
            decisions[rows] = model.fusion.decide(probabilities)
            histograms += metrics.histograms(targets[rows], probabilities)
        return decisions, histograms

    def _hits(self, decisions: Array) -> Array:
        return metrics.hits(self._targets, decisions)
