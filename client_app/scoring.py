"""Counting right answers. No other code is given a test sample, and nothing here steers a run."""

from dataclasses import replace

import numpy as np

from fedsift import chunks, metrics
from fedsift.data.samples import Samples
from fedsift.models.alone import Alone
from fedsift.models.inputs import Inputs
from fedsift.models.model import Model
from fedsift.protocol import FinalScores
from fedsift.records import Array


class Scorer:
    def __init__(self, samples: Samples, like: Inputs) -> None:
        """`samples` are all of the site's, unscreened. `like` says how the run reads them."""
        self._all, self._schema = samples, like.schema
        self._test = samples.take(samples.test_rows, keep_empty=True)
        columns = {name: self._test.columns[name] for name in like.samples.columns}
        self._inputs = like.of(replace(self._test, columns=columns))
        self._targets = self._test.targets(like.schema.classes)

    def correct(self, model: Model) -> int:
        return int(self._hits(model.fusion.decide(self._probabilities(model))).sum())

    def final_scores(self, model: Model) -> FinalScores:
        """At a site with no labels to train on, the two baselines get nothing right."""
        targets, probabilities = self._targets, self._probabilities(model)
        decisions, schema = model.fusion.decide(probabilities), self._schema
        right, training = self._hits(decisions), self._all.take(self._all.train_rows)
        usual = alone = np.zeros(len(targets), bool)
        if len(training) and len(targets):
            usual = self._hits(metrics.majority(training.targets(schema.classes)))
            uniform = model.plan.prior == "uniform"
            yardstick = Alone(
                [training], schema.classes, schema.multi_label, model.reading, uniform
            )
            alone = self._hits(yardstick.decisions(self._test))
        batches = chunks.batches(len(targets), len(schema.classes))
        return FinalScores(
            correct=int(right.sum()),
            alone_correct=int(alone.sum()),
            majority_correct=int(usual.sum()),
            rare=int((~usual).sum()),
            rare_correct=int(right[~usual].sum()),
            confusion=schema.labelling.confusion(targets, decisions),
            histograms=np.sum(
                [metrics.histograms(targets[rows], probabilities[rows]) for rows in batches],
                0,
                "i4",
            ),
        )

    def _probabilities(self, model: Model) -> Array:
        if not len(self._targets):
            return np.zeros(self._targets.shape)
        return model.probabilities(self._inputs, np.arange(len(self._targets)))

    def _hits(self, decisions: Array) -> Array:
        return metrics.hits(self._targets, decisions)
