"""Counting a site's right answers on its test samples. Nothing here steers a run."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.samples import Samples
from fedsift.maths import intervals, metrics
from fedsift.models.alone import Alone
from fedsift.models.inputs import Inputs
from fedsift.models.model import Model
from fedsift.values import FinalScores


class _Answers(NamedTuple):
    decisions: Array
    histograms: Array
    loss: float


class Scorer:
    def __init__(self, samples: Samples, like: Inputs) -> None:
        """`samples` are all of the site's, unscreened. `like` says how the run reads them."""
        self._all, self._schema = samples, like.schema
        self._test = samples.take(samples.test_rows, keep_empty=True)
        columns = {name: self._test.columns[name] for name in like.samples.columns}
        self._inputs = like.of(replace(self._test, columns=columns))
        self._targets = self._test.targets(like.schema.classes)

    def correct(self, model: Model) -> int:
        answers = self._answers(partial(model.probabilities, self._inputs), model.fusion.decide)
        return int(self._hits(answers.decisions).sum())

    def final_scores(self, model: Model) -> FinalScores:
        answers = self._answers(partial(model.answers, self._inputs), model.fusion.decide)
        right = self._hits(answers.decisions)
        majority, by_alone = self._baselines(model)
        alone = self._hits(by_alone.decisions) if by_alone else np.zeros_like(right)
        units = self._test.units
        of_accuracy = intervals.design_effect(right.astype(float), units)
        of_gain = intervals.design_effect(right.astype(float) - alone, units)
        return FinalScores(
            correct=int(right.sum()),
            alone_correct=int(alone.sum()),
            majority_correct=int(majority.sum()),
            rare=int((~majority).sum()),
            rare_correct=int(right[~majority].sum()),
            confusion=self._schema.labelling.confusion(self._targets, answers.decisions),
            histograms=answers.histograms,
            gained=int((right & ~alone).sum()),
            design_effect=round(max(of_accuracy, of_gain), 2),
            loss=round(answers.loss, 2),
            alone_loss=round(by_alone.loss, 2) if by_alone else 0.0,
            alone_histograms=by_alone.histograms if by_alone else 0 * answers.histograms,
        )

    def _baselines(self, model: Model) -> tuple[Array, _Answers | None]:
        """The majority class's hits, and the answers of training alone, if there are labels."""
        schema, training = self._schema, self._all.take(self._all.train_rows)
        if not (len(training) and len(self._test)):
            return np.zeros(len(self._test), bool), None
        majority = metrics.majority(training.targets(schema.classes))
        uniform = model.origin.terms.training.prior == "uniform"
        alone = Alone([training], schema.classes, schema.multi_label, model.reading, uniform)

        def predict(rows: Array) -> Array:
            return alone.probabilities(self._test.take(rows, keep_empty=True))

        return self._hits(majority), self._answers(predict, alone.decide)

    def _answers(
        self, predict: Callable[[Array], Array], decide: Callable[[Array], Array]
    ) -> _Answers:
        """`predict` gives the probabilities of some of the test samples."""
        targets = self._targets
        decisions, loss = np.zeros_like(targets), 0.0
        histograms = metrics.histograms(targets[:0], targets[:0])
        if not len(targets):
            return _Answers(decisions, histograms, loss)
        for rows in chunks.batches(*targets.shape):
            probabilities = predict(rows)
            decisions[rows] = decide(probabilities)
            histograms += metrics.histograms(targets[rows], probabilities)
            loss += metrics.log_losses(targets[rows], probabilities, self._schema.labelling).sum()
        return _Answers(decisions, histograms, float(loss))

    def _hits(self, decisions: Array) -> Array:
        return metrics.hits(self._targets, decisions)
