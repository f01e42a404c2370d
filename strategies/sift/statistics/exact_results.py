"""The statistics of how sites' own models do, under a secure sum."""

from typing import Any

import numpy as np

from fedsift.inference import validation
from fedsift.maths import metrics
from fedsift.models.stack import Interval
from fedsift.privacy.vectors import Arrays, Field, Key
from fedsift.scores.sheet import ScoreSheet
from fedsift.values import FinalScores
from strategies.outcomes import scale_of
from strategies.scores import gain_interval, score_entries
from strategies.sift.estimators import tuning
from strategies.statistic import Phase, SiteData, Statistic, Totals

_COARSER_VARIANCES = 2**8
"""The variance of a count of pairs grows with the cube of the samples."""


class Trials(Statistic):
    name = "trials"
    needs = "secure-sum"
    phase = Phase.AFTER_ENROLMENT
    tally = staticmethod(tuning.tally)

    def fields(self, totals: Totals) -> dict[Key, Field]:
        return {("", "trials"): Field(self.tally([]).shape, 48, 2.0**-10)}

    def compute(self, site: SiteData, totals: Totals) -> Arrays:
        trials = site.trials()
        return {} if trials is None else {("", "trials"): self.tally([trials])}

    def learn(self, totals: Totals) -> None:
        totals.hyperparameters = tuning.tuned(totals[self.name]["", "trials"])._asdict()


class Scores(Statistic):
    name = "scores"
    needs = "secure-sum"
    phase = Phase.AFTER_CLOSE
    from_every_site = True

    COUNTS = ("correct", "alone_correct", "majority_correct", "rare", "rare_correct")

    def fields(self, totals: Totals) -> dict[Key, Field]:
        sheet, fields = ScoreSheet(totals.schema, totals.terms), {}
        if sheet.is_kept:
            powers = [sheet.measures.powers.get(name, 0) for name in sheet.measures.names]
            steps = 2.0**-20 * _unit(totals) ** np.outer(powers, [1, 0, 2]).astype("f8")
            steps[:, 2] *= _COARSER_VARIANCES
            fields["", "sums"] = Field(sheet.shape, 64, steps)
        if totals.terms.reading.task:
            return fields
        nothing = np.zeros((0, len(totals.schema.classes)), bool)
        histograms = Field(metrics.histograms(nothing, nothing).shape, 32, 1.0)
        return fields | {
            ("", "counts"): Field((len(self.COUNTS) + 2,), 32, 1.0),
            ("", "confusion"): Field(
                totals.schema.labelling.confusion(nothing, nothing).shape, 32, 1.0
            ),
            ("", "histograms"): histograms,
            ("", "alone_histograms"): histograms,
            ("", "losses"): Field((2,), 48, 2.0**-10),
        }

    def compute(self, site: SiteData, totals: Totals) -> Arrays:
        scores = site.scores(totals.hyperparameters)
        sums = {} if scores.sums is None else {("", "sums"): scores.sums}
        if totals.terms.reading.task:
            return sums
        tested = scores.histograms[0].sum()
        comparable = tested if site.classes else 0
        counts = [*(getattr(scores, key) for key in self.COUNTS), tested, comparable]
        return sums | {
            ("", "counts"): np.array(counts),
            ("", "confusion"): scores.confusion,
            ("", "histograms"): scores.histograms,
            ("", "alone_histograms"): np.asarray(scores.alone_histograms),
            ("", "losses"): np.array([scores.loss, scores.alone_loss]),
        }

    def report(self, totals: Totals) -> dict[str, Any]:
        sheet, sums = ScoreSheet(totals.schema, totals.terms), totals[self.name].get(("", "sums"))
        if totals.terms.reading.task:
            return sheet.entries(FinalScores(sums=sums))
        arrays: dict[str, Any] = {
            key: array.astype("i8") for (_, key), array in totals[self.name].items()
        }
        del arrays["losses"]
        arrays["sums"] = sums
        if (losses := totals[self.name]["", "losses"].clip(0)).any():
            arrays["loss"], arrays["alone_loss"] = losses.tolist()
        *counts, tested, comparable = arrays.pop("counts").clip(0).tolist()
        total = FinalScores.model_construct(**dict(zip(self.COUNTS, counts, strict=True)), **arrays)
        interval = gain_interval([(total, tested)]) if tested == comparable else None
        entries = score_entries(total, tested, comparable) | {"gain_interval": interval}
        return entries | sheet.entries(total)


def _unit(totals: Totals) -> float:
    """The size of a regression's labels."""
    if totals.terms.reading.task != "regression":
        return 1.0
    if totals.terms.validated:
        fusion = validation.model_in(totals.terms).fusion
        return fusion.deviation if isinstance(fusion, Interval) else 1.0
    return scale_of(totals).deviation or 1.0
