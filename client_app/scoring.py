"""Counting a site's right answers on its test samples. Nothing here steers a run."""

from dataclasses import replace

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.samples import Samples
from fedsift.data.splits import units_of
from fedsift.maths import intervals, metrics
from fedsift.models.alone import Alone
from fedsift.models.inputs import Inputs
from fedsift.models.model import Model
from fedsift.values import FinalScores


class Scorer:
    def __init__(self, samples: Samples, like: Inputs) -> None:
        """`samples` are all of the site's, unscreened. `like` says how the run reads them."""
        self._all, self._schema = samples, like.schema
        self._test = samples.take(samples.test_rows, keep_empty=True)
        columns = {name: self._test.columns[name] for name in like.samples.columns}
        self._inputs = like.of(replace(self._test, columns=columns))
        self._targets = self._test.targets(like.schema.classes)

    def correct(self, model: Model) -> int:
        decisions, _ = self._answers(model, final=False)
        return int(self._hits(decisions).sum())

    def final_scores(self, model: Model) -> FinalScores:
        decisions, histograms = self._answers(model, final=True)
        right = self._hits(decisions)
        majority, alone = self._baselines(model)
        units = units_of(self._test.groups or [""] * len(right))
        of_accuracy = intervals.design_effect(right.astype(float), units)
        of_gain = intervals.design_effect(right.astype(float) - alone, units)
        return FinalScores(
            correct=int(right.sum()),
            alone_correct=int(alone.sum()),
            majority_correct=int(majority.sum()),
            rare=int((~majority).sum()),
            rare_correct=int(right[~majority].sum()),
            confusion=self._schema.labelling.confusion(self._targets, decisions),
            histograms=histograms,
            gained=int((right & ~alone).sum()),
            design_effect=round(max(of_accuracy, of_gain), 2),
        )

    def _baselines(self, model: Model) -> tuple[Array, Array]:
        """The hits of the majority class, and of training alone. Without labels there are none."""
        schema, training = self._schema, self._all.take(self._all.train_rows)
        if not (len(training) and len(self._test)):
            none = np.zeros(len(self._test), bool)
            return none, none
        majority = metrics.majority(training.targets(schema.classes))
        uniform = model.origin.terms.training.prior == "uniform"
        alone = Alone([training], schema.classes, schema.multi_label, model.reading, uniform)
        return self._hits(majority), self._hits(alone.decisions(self._test))

    def _answers(self, model: Model, final: bool) -> tuple[Array, Array]:
        """The decisions, and the histograms of the probabilities."""
        targets = self._targets
        decisions = np.zeros_like(targets)
        histograms = metrics.histograms(targets[:0], targets[:0])
        if not len(targets):
            return decisions, histograms
        predict = model.answers if final else model.probabilities
        for rows in chunks.batches(*targets.shape):
            probabilities = predict(self._inputs, rows)
            decisions[rows] = model.fusion.decide(probabilities)
            histograms += metrics.histograms(targets[rows], probabilities)
        return decisions, histograms

    def _hits(self, decisions: Array) -> Array:
        return metrics.hits(self._targets, decisions)
