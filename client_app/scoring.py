"""Counting a site's right answers on its test samples. Nothing here steers a run."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from client_app.local_data import LocalData
from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.data.samples import Samples
from fedsift.maths import intervals, metrics
from fedsift.models.alone import Alone
from fedsift.models.alone_outcomes import AloneOutcome
from fedsift.models.model import Model
from fedsift.privacy.small_cells import with_usual_outcomes
from fedsift.scores.measures import Answers
from fedsift.scores.sheet import ScoreSheet
from fedsift.scores.subgroups import memberships
from fedsift.values import FinalScores
from strategies.site.learner import Learner


class _Answers(NamedTuple):
    decisions: Array
    histograms: Array
    loss: float


class Scorer:
    def __init__(self, data: LocalData, learner: Learner, sheet: ScoreSheet) -> None:
        """The samples are unscreened, and read as the learner's are."""
        samples, like, self._private = data.samples, learner.inputs, data.private
        self._all, self._schema, self._learner, self._sheet = samples, like.schema, learner, sheet
        self._test = samples.take(samples.test_rows, keep_empty=True)
        columns = {name: self._test.columns[name] for name in like.samples.columns}
        self._inputs = like.of(replace(self._test, columns=columns))

    @cached_property
    def _targets(self) -> Array:
        return self._test.targets(self._schema.classes)

    def correct(self, model: Model) -> int:
        if not model.classes:
            return 0
        answers = self._answers(partial(model.outputs, self._inputs), model.fusion.decide)
        return int(self._hits(answers.decisions).sum())

    def final_scores(self, model: Model) -> FinalScores:
        training = self._all.take(self._all.train_rows)
        if not model.reading.task:
            return self._class_scores(model, training)
        rival = None
        if model.reading.task == "anomaly":
            alone = self._learner.alone()
            rival = alone.measured(self._inputs) if alone and len(self._test) else None
        elif len(training) and len(self._test):
            usual = training.take(with_usual_outcomes(training, fewest=1))
            rival = AloneOutcome(usual, model.reading).outputs(self._test)
        return FinalScores(sums=self._sums(model, rival))

    def _sums(self, model: Model, rival: Array | None) -> Array | None:
        inputs, sheet, patients = self._inputs, self._sheet, self._test.units
        if not (sheet.is_kept and len(patients)):
            return None
        answers = Answers(inputs.truth, model.measured(inputs), rival, patients)
        left_out = self._learner.left_out()
        elsewhere = left_out.measured(inputs) if left_out else None
        fewest = 2 * inputs.reading.fewest("table")
        members = memberships(sheet.subgroups, self._shared_cells, patients, fewest)
        return sheet.sums(answers, elsewhere, members)

    def _shared_cells(self, modality: str) -> Array:
        values = self._inputs.values(modality)
        return np.full_like(values, np.nan) if modality in self._private else values

    def _class_scores(self, model: Model, training: Samples) -> FinalScores:
        answers = self._answers(partial(model.answers, self._inputs), model.fusion.decide)
        right = self._hits(answers.decisions)
        majority, by_alone, rival = self._baselines(model, training)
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
            sums=self._sums(model, rival),
        )

    def _baselines(
        self, model: Model, training: Samples
    ) -> tuple[Array, _Answers | None, Array | None]:
        """The majority class's hits; and if there are labels, the answers of training alone.

        Their probabilities come too, if the sheet needs them. With many classes they are large.
        """
        schema = self._schema
        if not (len(training) and len(self._test)):
            return np.zeros(len(self._test), bool), None, None
        majority = metrics.majority(training.targets(schema.classes))
        uniform = model.origin.terms.training.prior == "uniform"
        alone = Alone([training], schema.classes, schema.multi_label, model.reading, uniform)

        def predict(rows: Array) -> Array:
            return alone.probabilities(self._test.take(rows, keep_empty=True))

        if not self._sheet.is_kept:
            return self._hits(majority), self._answers(predict, alone.decide), None
        probabilities = alone.probabilities(self._test)
        answers = self._answers(probabilities.__getitem__, alone.decide)
        return self._hits(majority), answers, probabilities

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
