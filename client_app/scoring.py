"""Counting right answers. No other code is given a test sample, and nothing here steers a run."""

import numpy as np

from fedsift import metrics
from fedsift.models.inputs import Inputs
from fedsift.models.model import Model
from fedsift.protocol import FinalScores, Plan
from fedsift.records import Array
from strategies.site.weighted import WeightedLearner


class Scorer:
    def __init__(self, test: Inputs, training: Inputs, plan: Plan) -> None:
        self._test, self._training, self._plan = test, training, plan
        self._labels = test.schema.labelling
        self._targets = test.samples.targets(test.schema.classes)

    def correct(self, model: Model) -> int:
        return int(self._hits(self._probabilities(model)).sum())

    def final_scores(self, model: Model) -> FinalScores:
        targets, probabilities = self._targets, self._probabilities(model)
        right = self._hits(probabilities)
        yardstick = WeightedLearner("", self._training, self._plan, {})
        usual = metrics.hits(targets, metrics.majority(yardstick.targets))
        return FinalScores(
            correct=int(right.sum()),
            alone_correct=int(self._hits(yardstick.alone(self._test)).sum()) if len(targets) else 0,
            majority_correct=int(usual.sum()),
            rare=int((~usual).sum()),
            rare_correct=int(right[~usual].sum()),
            confusion=self._labels.confusion(targets, self._labels.decide(probabilities)),
            histograms=metrics.histograms(targets, probabilities),
        )

    def _probabilities(self, model: Model) -> Array:
        if not len(self._targets):
            return np.zeros(self._targets.shape)
        return model.probabilities(self._test, np.arange(len(self._targets)))

    def _hits(self, probabilities: Array) -> Array:
        return metrics.hits(self._targets, self._labels.decide(probabilities))
